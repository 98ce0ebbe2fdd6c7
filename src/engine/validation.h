#pragma once

#include <cstdint>
#include <string>

#include "engine/engine.h"
#include "engine/request.h"

namespace winnow {

// In the words by which agents know that a request does not fit, and find its three numbers.
std::string DescribeOverflow(int max_model_len, int output_tokens, int64_t input_tokens);

// Throws FieldError if a value is out of range.
void ValidateSampling(const Sampling& sampling);

// Throws FieldError if the engine that `info` describes cannot serve the request.
void ValidateRequest(const Request& request, const EngineInfo& info);

}  // namespace winnow
