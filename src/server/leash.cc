#include "server/leash.h"

#include <malloc.h>
#include <pthread.h>

#include <exception>
#include <future>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace winnow {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kMaxHeapBytes = int64_t{1} << 30;
constexpr intptr_t kMaxStackBytes = intptr_t{4} << 20;  // Wherever the work allocates.
constexpr size_t kStackPerSourceByte = 1024;            // "a****" takes a frame for each star.

thread_local Leash* current = nullptr;

class ScopedLeash {
 public:
  explicit ScopedLeash(Leash* leash) : outer_(std::exchange(current, leash)) {}
  ScopedLeash(const ScopedLeash&) = delete;
  ScopedLeash& operator=(const ScopedLeash&) = delete;
  ~ScopedLeash() { current = outer_; }

 private:
  Leash* outer_;
};

intptr_t StackPosition() { return reinterpret_cast<intptr_t>(__builtin_frame_address(0)); }

int64_t SizeOf(void* block) { return static_cast<int64_t>(malloc_usable_size(block)); }

// A std::thread cannot be given the size of its stack.
void RunWithStack(size_t bytes, std::packaged_task<void()> task) {
  const auto start = [](void* argument) -> void* {
    (*static_cast<std::packaged_task<void()>*>(argument))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, bytes);
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, start, &task);
  pthread_attr_destroy(&attributes);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start a thread for a grammar");
  pthread_join(thread, nullptr);
  task.get_future().get();
}

}  // namespace

void Leash::Run(const std::function<void()>& work) {
  deadline_ = Clock::now() + patience_;
  stack_top_ = StackPosition();
  const ScopedLeash scope(this);
  work();
}

void Leash::RunDeep(size_t source_bytes, const std::function<void()>& work) {
  RunWithStack(2 * kMaxStackBytes + kStackPerSourceByte * source_bytes, std::packaged_task<void()>([&] { Run(work); }));
}

// Once past a limit it throws each time, since a stream swallows what is thrown within it.
void Leash::Check(size_t more_bytes) const {
  if (std::uncaught_exceptions() > 0) return;
  const ScopedLeash none(nullptr);  // Making an Error allocates.
  if (stack_top_ - StackPosition() > kMaxStackBytes) throw Error("its rules or references are nested too deep");
  if (std::cmp_greater(more_bytes, kMaxHeapBytes - held_bytes_)) {
    throw Error("it takes over {} GiB to work through", kMaxHeapBytes >> 30);
  }
  if (Clock::now() > deadline_) throw Error("it takes over {} s to work through", patience_.count());
}

// The linker's --wrap sends calls of `operator new` and both forms of `operator delete` here. Replacing those instead
// would blind the sanitizers.
extern "C" {

void* __real__Znwm(size_t bytes);
void __real__ZdlPv(void* block);
void __real__ZdlPvm(void* block, size_t bytes);

void* __wrap__Znwm(size_t bytes) {
  if (current == nullptr) return __real__Znwm(bytes);
  current->Check(bytes);
  void* const block = __real__Znwm(bytes);
  current->Count(SizeOf(block));
  return block;
}

void __wrap__ZdlPv(void* block) {
  if (current != nullptr) current->Count(-SizeOf(block));
  __real__ZdlPv(block);
}

void __wrap__ZdlPvm(void* block, size_t bytes) {
  if (current != nullptr) current->Count(-SizeOf(block));
  __real__ZdlPvm(block, bytes);
}

}  // extern "C"
}  // namespace winnow
