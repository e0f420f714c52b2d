"""The fields of an output row."""

import json
import time
from typing import Any

from deploy.bulk.errors import RowError
from deploy.bulk.generation import Generation
from deploy.bulk.options import Options
from deploy.bulk.requests import Request
from deploy.bulk.rows import Row, has_failed

Result = dict[str, Any]


def answered(row: Row, request: Request, answer: Generation, started: float, options: Options) -> Result:
    samples = answer.samples()
    if isinstance(wanted := request.body.get("n"), int) and len(samples) < wanted:
        raise RowError(f"n asks for {wanted} samples, and the server gave {len(samples)}")
    for sample in samples:
        text = sample.pop("generation")
        for phrase in request.stop_phrases:  # some servers leave it in
            text = text.partition(phrase)[0]
        sample[options.generation_key] = text
    fields = {**samples[0], **({"samples": samples} if len(samples) > 1 else {})}
    text = fields.pop(options.generation_key)
    if request.is_batch:
        fields["response"] = {"status_code": 200, "request_id": answer.request_id, "body": answer.reply}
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
    for sample in samples:
        try:
            if request.response_format is not None and "tool_calls" not in sample:
                _check_format(sample[options.generation_key], request.response_format)
        except Exception as error:  # the validators of the user's model can raise anything
            problem = f"the answer (finish_reason {sample['finish_reason']}) does not fit response_format: {error}"
            return failed(row, RowError(" ".join(problem.split())), result)
    return result


def failed(row: Row, error: RowError, result: Result) -> Result:
    return {**row.fields, **result, "finish_reason": "error", "error": f"{row.place}: {error}"}


def _check_format(text: str, response_format: Any) -> None:
    if hasattr(response_format, "model_validate_json"):
        response_format.model_validate_json(text)
    elif response_format.get("type") != "text":
        json.loads(text)
