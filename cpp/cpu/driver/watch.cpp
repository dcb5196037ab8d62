#include "cpu/driver/watch.h"

#include <utility>

namespace voxconv::cpu {

Watch::Watch(bool (*should_stop)())
    : should_stop_(should_stop), outer_(std::exchange(current(), this)) {}

Watch::~Watch() {
  current() = outer_;
}

Watch*& Watch::current() {
  thread_local Watch* watch = nullptr;
  return watch;
}

bool Watch::is_cancelled() {
  Watch* watch = current();
  if (watch == nullptr) {
    return false;
  }
  if (!watch->stopped_ && std::this_thread::get_id() == watch->owner_ &&
      Clock::now() >= watch->next_) {
    watch->stopped_ = watch->should_stop_();
    watch->next_ = Clock::now() + kInterval;
  }
  return watch->stopped_;
}

}  // namespace voxconv::cpu
