"""The fields of an output row."""

import json
import time
from typing import Any

from deploy.bulk.errors import RowError
from deploy.bulk.generation import Generation
from deploy.bulk.options import Options
from deploy.bulk.rows import Row, has_failed

Result = dict[str, Any]


def answered(row: Row, answer: Generation, started: float, options: Options) -> Result:
    fields = answer.fields()
    text = fields.pop("generation")
    for phrase in options.stop_phrase:  # some servers leave it in
        text = text.partition(phrase)[0]
    if options.add_generation_stats:
        ended = time.time()
        usage = answer.usage or {}
        fields["num_generated_tokens"] = usage.get("completion_tokens")
        details = usage.get("completion_tokens_details")
        if isinstance(details, dict) and details.get("reasoning_tokens") is not None:
            fields["num_reasoning_tokens"] = details["reasoning_tokens"]
        fields.update(
            usage=answer.usage,
            generation_start_time=started,
            generation_end_time=ended,
            generation_time=ended - started,
        )
    result = {**row.fields, **fields, options.generation_key: text}
    if has_failed(row.fields):  # an earlier job's output is this one's input
        result.pop("error", None)
    if options.response_format is not None and "tool_calls" not in fields:
        try:
            _check_format(text, options.response_format)
        except Exception as error:  # the validators of the user's model can raise anything
            problem = f"the answer (finish_reason {answer.finish_reason}) does not fit response_format: {error}"
            return failed(row, RowError(" ".join(problem.split())), result)
    return result


def failed(row: Row, error: RowError, result: Result) -> Result:
    return {**row.fields, **result, "finish_reason": "error", "error": f"line {row.line}: {error}"}


def _check_format(text: str, response_format: Any) -> None:
    if hasattr(response_format, "model_validate_json"):
        response_format.model_validate_json(text)
    elif response_format.get("type") != "text":
        json.loads(text)
