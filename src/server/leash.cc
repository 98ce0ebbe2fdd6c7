#include "server/leash.h"

#include <pthread.h>

#include <cstddef>
#include <exception>

namespace winnow {
namespace {

thread_local const Leash* current = nullptr;

// Half-way down, which leaves room for later passes that recurse as deep but allocate nothing.
uintptr_t StackFloor() {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return 0;
  void* bottom = nullptr;
  size_t bytes = 0;
  pthread_attr_getstack(&attributes, &bottom, &bytes);
  pthread_attr_destroy(&attributes);
  return reinterpret_cast<uintptr_t>(bottom) + bytes / 2;
}

}  // namespace

Leash::Leash(Clock::time_point deadline) : deadline_(deadline), stack_floor_(StackFloor()) {
  WINNOW_CHECK(current == nullptr);
  current = this;
}

Leash::~Leash() { current = nullptr; }

void Leash::Check() const {
  const bool deep = reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) < stack_floor_;
  if ((deep || Clock::now() > deadline_) && std::uncaught_exceptions() == 0) throw Error(deep ? too_deep_ : too_slow_);
}

}  // namespace winnow

// The linker's --wrap sends calls of `operator new` here. Replacing it instead would blind the sanitizers.
extern "C" void* __real__Znwm(size_t bytes);
extern "C" void* __wrap__Znwm(size_t bytes) {
  if (winnow::current != nullptr) winnow::current->Check();
  return __real__Znwm(bytes);
}
