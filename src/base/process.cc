#include "base/process.h"

#include <malloc.h>
#include <sys/resource.h>

namespace winnow {

// Left alone, glibc raises both thresholds for good once a large block is freed. Each thread's heap then keeps
// megabytes at its end, out of malloc_trim's reach.
void KeepHeapsShrinking() {
  mallopt(M_TRIM_THRESHOLD, 128 << 10);
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
}

void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace winnow
