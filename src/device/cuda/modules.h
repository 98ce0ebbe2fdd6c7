#pragma once

// CUDA loads a kernel's code at its first use, which takes device memory and waits for the kernels that are running.
// So each .cu file registers its module, and opening a GPU loads every kernel of every module.
namespace winnow::cuda {

// By any kernel of it. Returns true, so that it can initialise a variable.
bool RegisterModule(void (*kernel)());

// On the current GPU. Where CUDA cannot list a module's kernels, they still load at their first use.
void LoadModules();

#ifdef __CUDACC__
namespace {
__global__ void ModuleMarker() {}
[[maybe_unused]] const bool kModuleIsRegistered = RegisterModule(ModuleMarker);
}  // namespace
#endif

}  // namespace winnow::cuda
