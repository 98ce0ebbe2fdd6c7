#include "base/error.h"

namespace winnow {

void FailCheck(const char* condition, const char* file, int line) {
  throw std::logic_error(fmt::format("internal error: {} does not hold at {}:{}", condition, file, line));
}

}  // namespace winnow
