#include "cpu/driver/openmp.h"

#include <dlfcn.h>
#include <pthread.h>

#include <fstream>
#include <sstream>
#include <string>

namespace voxconv::cpu {
namespace {

// Whether Linux says that this process came from a fork with no exec. In doubt, it did.
bool started_as_a_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  // The flags are the seventh field after the program's name, which may hold anything.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < 6; ++field) {
    fields >> skipped;
  }
  unsigned flags = 0;
  return !(fields >> flags) || (flags & kForkedWithoutExec) != 0;
}

// In a forked child, GNU OpenMP waits for ever for its parent's threads.
bool forked = [] {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return started_as_a_fork();
}();

template <class Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

}  // namespace

bool run_on_openmp(int threads, const std::function<void(int)>& work) {
  // LLVM's and Intel's runtimes have GNU's entry point too.
  static const auto parallel =
      find<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");
  static const auto max_threads = find<int()>("omp_get_max_threads");
  static const auto thread_number = find<int()>("omp_get_thread_num");
  if (forked || !parallel || !max_threads || !thread_number || max_threads() < threads) {
    return false;
  }
  auto member = [&] {
    if (const int thread = thread_number(); thread < threads) {
      work(thread);
    }
  };
  // A team of any size but the usual one would make the runtime end and start threads.
  constexpr unsigned kUsualTeam = 0;
  parallel([](void* body) { (*static_cast<decltype(member)*>(body))(); }, &member, kUsualTeam, 0);
  return true;
}

}  // namespace voxconv::cpu
