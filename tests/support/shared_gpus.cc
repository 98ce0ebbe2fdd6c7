// For test programs whose ranks share a GPU. CUDA reads the setting only once, so it must precede the first test.
#include "device/device.h"

namespace winnow::test {
namespace {

[[maybe_unused]] const bool kExpectsSharedGpus = (ExpectSharedGpus(), true);

}  // namespace
}  // namespace winnow::test
