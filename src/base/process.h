#pragma once

// Settings of the whole process.
namespace winnow {

// Each stream holds a socket, and the usual soft limit is 1,024.
void RaiseOpenFileLimit();
// Lets the memory of large requests go back to the system. It slows large allocations, so it comes after loading.
void KeepHeapsShrinking();

}  // namespace winnow
