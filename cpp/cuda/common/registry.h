// The kernels of the table, by name. Free of CUDA's headers, so that plain C++ can launch them.
#pragma once

#include <stdexcept>
#include <string>
#include <unordered_map>

#include "common/problem.h"

namespace voxconv::cuda {

// Reaches Python as voxconv.KernelError.
struct KernelError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Everything that one launch needs.
struct Call {
  Problem problem;
  Operands operands;
  int splits;  // Slices of the reduction; more than one for split-K.
  void* stream;
};

using Launcher = void (*)(const Call&);

// Built on first use, because other files' static initialisers fill it.
inline std::unordered_map<std::string, Launcher>& launchers() {
  static std::unordered_map<std::string, Launcher> table;
  return table;
}

// Called by the static initialisers that CMake writes from the kernel table.
inline bool register_kernel(const char* name, Launcher launcher) {
  return launchers().emplace(name, launcher).second;
}

// Queues the named kernel on the call's stream, in the current context.
inline void launch_by_name(const std::string& name, const Call& call) {
  const auto found = launchers().find(name);
  if (found == launchers().end()) {
    throw KernelError("kernel " + name + " is in the table but not in this build: rebuild voxconv");
  }
  try {
    found->second(call);
  } catch (const KernelError& error) {
    throw KernelError("kernel " + name + ": " + error.what());
  }
}

}  // namespace voxconv::cuda
