// Which kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace tideloop {

// Fastest first. The last is the emulation, which exists for tests.
std::vector<std::string> instruction_sets();

const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace tideloop
