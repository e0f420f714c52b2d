"""From the machine's limits to a workload's limit in generated tokens per second."""

import math

from benchmarks.machine import MachineLimits
from benchmarks.models.shape import ModelShape
from benchmarks.workloads import MAX_CONCURRENT_REQUESTS, Workload


def limit_tokens_per_second(workload: Workload, shape: ModelShape, machine: MachineLimits, bits: int) -> float:
    """The speed of an engine that does only the unavoidable arithmetic and reads, each at full rate.

        time = prefill arithmetic + max(decode arithmetic, decode reads)

    - Arithmetic: 2 operations per body weight for each token fed in, 2 per head weight for each token
      generated, and 4 * hidden * layers for each pair of a token and a position it attends to.
    - Reads: every weight once per decode step, and 16-bit keys and values for each attended position.
    - Steps: the fewest that the longest request and the cap on concurrent requests allow.

    With 8 or 4 bits the matrix products run at the int8 rate. Decode steps that ride along with a
    prefill share its reads, so a scheduler could in principle exceed this figure slightly.
    """
    float_rate = machine.float_ops_per_second or math.inf
    matrix_rate = machine.int8_ops_per_second if bits <= 8 else float_rate

    def arithmetic_seconds(tokens_in: int, tokens_out: int, attended: int) -> float:
        products = 2 * (tokens_in * shape.body_weights + tokens_out * shape.head_weights)
        attention = 4 * shape.hidden * shape.layers * attended
        return products / matrix_rate + attention / float_rate

    lengths = workload.lengths
    prefill_attended = sum(prompt * (prompt + 1) // 2 for prompt, _ in lengths)
    prefill = arithmetic_seconds(sum(prompt for prompt, _ in lengths), len(lengths), prefill_attended)

    # Each request's first token comes out of its prefill.
    decoded = workload.generated_tokens - len(lengths)
    decode_attended = sum(prompt + step for prompt, output in lengths for step in range(1, output))
    steps = max(max(output - 1 for _, output in lengths), decoded / MAX_CONCURRENT_REQUESTS)
    kv_bytes_per_token = 2 * 2 * shape.kv_width * shape.layers
    read_bytes = steps * shape.weight_bytes(bits) + decode_attended * kv_bytes_per_token
    decode = max(arithmetic_seconds(decoded, decoded, decode_attended), read_bytes / machine.bytes_per_second)

    return workload.generated_tokens / (prefill + decode)
