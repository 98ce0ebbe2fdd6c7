#pragma once

namespace winnow::grammar {

// The whole life of a helper process, which the program enters on kHelperCommand. See Helper.
[[noreturn]] void RunHelper();

}  // namespace winnow::grammar
