"""From the machine's limits to a workload's limit in generated tokens per second."""

import math

from benchmarks.machine import MachineLimits
from benchmarks.models.shape import ModelShape
from benchmarks.workloads import MAX_CONCURRENT_REQUESTS, Workload


def limit_tokens_per_second(workload: Workload, shape: ModelShape, machine: MachineLimits, bits: int) -> float:
    """The speed of an engine that does only the unavoidable arithmetic and reads, each at full rate.

        time = prefill arithmetic + max(decode arithmetic, decode reads)

    - Arithmetic: 2 operations per body weight for each token fed in, 2 per head weight for each token
      generated, and 4 * the queries' width for each pair of a token and a position it attends to in a layer.
    - Reads: every weight once per decode step, and 16-bit keys and values for each attended position.
    - Experts: a token takes only its own, and a step reads those that its tokens would pick at random.
    - Steps: the fewest that the longest request and the cap on concurrent requests allow.

    With 8 or 4 bits the matrix products run at the int8 rate. Decode steps that ride along with a
    prefill share its reads, so a scheduler could in principle exceed this figure slightly.
    """
    float_rate = machine.float_ops_per_second or math.inf
    matrix_rate = machine.int8_ops_per_second if bits <= 8 else float_rate

    def arithmetic_seconds(tokens_in: int, tokens_out: int, attended: int) -> float:
        products = 2 * (tokens_in * shape.body_weights_with(shape.experts_per_token) + tokens_out * shape.head_weights)
        attention = 4 * shape.query_width * attended
        return products / matrix_rate + attention / float_rate

    lengths = workload.lengths
    prefill_attended = sum(shape.attended(position + 1) for prompt, _ in lengths for position in range(prompt))
    prefill = arithmetic_seconds(sum(prompt for prompt, _ in lengths), len(lengths), prefill_attended)

    # Each request's first token comes out of its prefill.
    decoded = workload.generated_tokens - len(lengths)
    decode_attended = sum(shape.attended(prompt + step) for prompt, output in lengths for step in range(1, output))
    steps = max(max(output - 1 for _, output in lengths), decoded / MAX_CONCURRENT_REQUESTS)
    experts = shape.experts * (1 - (1 - shape.experts_per_token / shape.experts) ** (decoded / steps))
    step_bytes = (shape.body_weights_with(experts) + shape.head_weights) * bits // 8
    read_bytes = steps * step_bytes + decode_attended * 2 * 2 * shape.kv_width
    decode = max(arithmetic_seconds(decoded, decoded, decode_attended), read_bytes / machine.bytes_per_second)

    return workload.generated_tokens / (prefill + decode)
