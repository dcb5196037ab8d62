#include "cpu/driver/parallel.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/driver/openmp.h"
#include "cpu/driver/watch.h"

namespace voxconv::cpu {
namespace {

// Each thread starts on a range of items of its own, whose inputs overlap in its cache and whose
// pages no other thread faults in at the same time. Then it helps with the other ranges.
class Job {
 public:
  Job(int64_t items, int threads, const Work& work) : work_(work), ranges_(threads) {
    std::fegetenv(&environment_);
    for (int thread = 0; thread < threads; ++thread) {
      ranges_[thread].next = items * thread / threads;
      ranges_[thread].end = items * (thread + 1) / threads;
    }
  }

  void drain(int thread) {
    for (size_t turn = 0; turn < ranges_.size(); ++turn) {
      Range& range = ranges_[(thread + turn) % ranges_.size()];
      for (int64_t item = range.next++; item < range.end; item = range.next++) {
        if (Watch::is_cancelled()) {
          return;
        }
        work_(thread, item);
      }
    }
  }

  // A helper rounds and flushes denormals as the caller does, or bits would vary from run to run.
  void help(int thread) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment_);
    Watch* const outer = std::exchange(Watch::current(), watch_);
    drain(thread);
    Watch::current() = outer;
    std::fesetenv(&own);
  }

  int joined = 0;  // These two count the pool's helpers, under its lock.
  int finished = 0;

 private:
  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };

  const Work& work_;
  std::vector<Range> ranges_;
  std::fenv_t environment_;
  Watch* watch_ = Watch::current();
};

// Its workers sleep between jobs.
class Pool {
 public:
  void run(Job& job, int helpers) {
    std::unique_lock lock(mutex_);
    start_workers(helpers);
    invitations_.insert(invitations_.end(), std::min(helpers, workers_), &job);
    lock.unlock();
    invited_.notify_all();

    job.drain(0);

    // A worker that has not woken by now is not waited for.
    lock.lock();
    std::erase(invitations_, &job);
    helper_finished_.wait(lock, [&] { return job.finished == job.joined; });
  }

 private:
  void start_workers(int wanted) {
    try {
      for (; workers_ < wanted; ++workers_) {
        std::thread([this] { serve(); }).detach();
      }
    } catch (const std::system_error&) {
      // The threads that did start take all the items.
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      invited_.wait(lock, [this] { return !invitations_.empty(); });
      Job& job = *invitations_.front();
      invitations_.pop_front();
      const int thread = ++job.joined;
      lock.unlock();
      job.help(thread);
      lock.lock();
      ++job.finished;
      helper_finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable invited_;
  std::condition_variable helper_finished_;
  std::deque<Job*> invitations_;
  int workers_ = 0;
};

// Never destroyed, because its workers outlive main(). A forked child has none of them, and the
// lock may have been held at the fork, so it starts again with a new pool.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void parallel_for(int64_t items, int threads, bool on_openmp, const Work& work) {
  threads = static_cast<int>(std::clamp<int64_t>(items, 1, threads));
  if (threads == 1) {
    for (int64_t item = 0; item < items && !Watch::is_cancelled(); ++item) {
      work(0, item);
    }
    return;
  }
  Job job(items, threads, work);
  if (!on_openmp || !run_on_openmp(threads, [&](int thread) { job.help(thread); })) {
    pool->run(job, threads - 1);
  }
}

}  // namespace voxconv::cpu
