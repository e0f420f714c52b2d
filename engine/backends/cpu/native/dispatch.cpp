#include <stdexcept>
#include <utility>

#include "machine.h"

namespace tideloop {

static std::vector<std::pair<std::string, const Kernels*>> supported() {
  std::vector<std::pair<std::string, const Kernels*>> sets;
#if defined(HAS_avx512) || defined(HAS_avx512_vnni)
  const bool has_vnni = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
#if defined(HAS_avx512)
  if (has_vnni && __builtin_cpu_supports("avx512bf16")) sets.emplace_back("avx512", &avx512);
#endif
#if defined(HAS_avx512_vnni)
  // Intel's cores do a product of bfloat16 pairs more slowly than two of float32.
  if (has_vnni) sets.emplace(__builtin_cpu_is("intel") ? sets.begin() : sets.end(), "avx512_vnni", &avx512_vnni);
#endif
#if defined(HAS_avx2)
  // Every processor with these two has F16C as well.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.emplace_back("avx2", &avx2);
#endif
#if defined(HAS_portable)
  sets.emplace_back("portable", &portable);
#endif
#if defined(HAS_avx512_emulated)
  sets.emplace_back("avx512_emulated", &avx512_emulated);
#endif
  return sets;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (auto& [name, kernels] : supported()) names.push_back(name);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (auto& [name, kernels] : supported()) {
    if (name == instruction_set) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run " + instruction_set);
}

}  // namespace tideloop
