// Lets a long call be stopped part of the way.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace voxconv::cpu {

// While one lives, the work that its thread starts asks it now and then whether to go on.
class Watch {
 public:
  // `should_stop` is only ever called on this thread.
  explicit Watch(bool (*should_stop)());
  Watch(const Watch&) = delete;
  ~Watch();

  bool has_stopped() const { return stopped_; }

  // The calling thread's, or null. A helper takes on that of the thread which it helps.
  static Watch*& current();
  // Whether the calling thread's work is no longer wanted. It is quick.
  static bool is_cancelled();

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};

  bool (*should_stop_)();
  Watch* outer_;  // A signal's handler may make a call of its own.
  std::thread::id owner_ = std::this_thread::get_id();
  Clock::time_point next_ = Clock::now() + kInterval;
  std::atomic<bool> stopped_ = false;
};

}  // namespace voxconv::cpu
