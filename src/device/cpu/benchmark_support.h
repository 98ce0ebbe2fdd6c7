#pragma once

#include <memory>

#include "device/benchmark_support.h"
#include "device/cpu/thread_pool.h"

namespace winnow::cpu {

std::unique_ptr<BenchmarkSupport> MakeBenchmarkSupport(ThreadPool& pool);

}  // namespace winnow::cpu
