// How threads share a list of calls.
//
// Every thread runs every kernel, and a kernel is a sequence of `Worker::for_each` phases. A phase
// ends when its items are done, not when all threads have arrived, so a thread that loses its core
// delays the others only if it holds an item. Such a thread passes through finished phases later:
// outside `for_each`, a kernel must not touch memory that a later phase writes.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <vector>

#include "simd.h"

namespace headrace {

struct Team {
  // A thread takes its share of a phase from the front, so that it streams through memory, and
  // others steal from the back. Counts that belong to an earlier phase stand for zero.
  struct Taken {
    uint64_t phase : 20, front : 22, back : 22;
  };
  struct alignas(kCacheLine) Share {
    std::atomic<Taken> taken{};
  };

  explicit Team(int threads) : shares(threads) {}

  std::vector<Share> shares;
  alignas(kCacheLine) std::atomic<int64_t> items_done{0};
  std::atomic<uint32_t> phases_done{0};
};

class Worker {
 public:
  Worker(Team& team, int index, int threads) : team_(team), index_(index), threads_(threads) {}

  // Calls `work(item)` once, on some thread, for each item below `count`, and waits for them all.
  template <class Work>
  void for_each(int64_t count, Work work) {
    for (int64_t first = 0; first < count; first += kPhaseItems) {
      int64_t items = std::min(count - first, kPhaseItems), done = 0;
      for (int turn = 0; turn < threads_ && !phase_is_over(); turn++) {
        int owner = (index_ + turn) % threads_;
        for (int64_t item; (item = take(owner, items)) >= 0; done++) work(first + item);
      }
      finish_phase(done, items);
    }
  }

 private:
  static constexpr int64_t kPhaseItems = (1 << 22) - 1;  // as many as `Taken` can count

  // Longer than the usual wait for another thread's last item. Sleeping after that frees this
  // core for whichever thread was displaced.
  static constexpr std::chrono::microseconds kSpinTime{150};

  bool phase_is_over() const { return team_.phases_done.load(std::memory_order_acquire) > phase_; }

  int64_t take(int owner, int64_t count) {
    int64_t first = count * owner / threads_, end = count * (owner + 1) / threads_;
    std::atomic<Team::Taken>& taken = team_.shares[owner].taken;
    Team::Taken seen = taken.load(std::memory_order_relaxed);
    while (seen.phase <= phase_) {
      Team::Taken next = seen.phase == phase_ ? seen : Team::Taken{phase_, 0, 0};
      if (first + next.front >= end - next.back) break;
      int64_t item = owner == index_ ? first + next.front++ : end - ++next.back;
      if (taken.compare_exchange_weak(seen, next, std::memory_order_relaxed)) return item;
    }
    return -1;
  }

  void finish_phase(int64_t done, int64_t count) {
    if (done > 0 && team_.items_done.fetch_add(done) + done == count) {
      team_.items_done.store(0, std::memory_order_relaxed);
      team_.phases_done.store(phase_ + 1);
      team_.phases_done.notify_all();
    } else if (!phase_is_over()) {
      auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!phase_is_over() && std::chrono::steady_clock::now() < deadline) pause();
      team_.phases_done.wait(phase_);
    }
    phase_++;
  }

  Team& team_;
  const int index_, threads_;
  uint32_t phase_ = 0;
};

}  // namespace headrace
