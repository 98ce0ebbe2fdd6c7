#include "cli/client/figures.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <numeric>

#include "cli/flags/values.h"

namespace winnow {
namespace {

void AddLatencies(const char* name, const std::vector<double>& seconds, Json& figures) {
  if (seconds.empty()) return;
  const double mean = std::reduce(seconds.begin(), seconds.end()) / static_cast<double>(seconds.size());
  figures[fmt::format("mean_{}_ms", name)] = 1000 * mean;
  figures[fmt::format("median_{}_ms", name)] = 1000 * Percentile(seconds, 50);
  figures[fmt::format("p99_{}_ms", name)] = 1000 * Percentile(seconds, 99);
}

}  // namespace

RequestTiming::RequestTiming(const Exchange& exchange)
    : sent(exchange.sent), ended(exchange.ended), error(exchange.error) {
  if (!error.empty()) return;
  try {
    bool counted = false;
    for (const std::string_view line : SplitList(exchange.response, '\n')) {
      if (!line.starts_with("data:") || line.find('{') == std::string_view::npos) continue;
      const Json event = ParseJsonObject(line.substr(line.find('{')), "An event");
      const JsonObject chunk(event);
      if (const Json* failure = chunk.Find("error")) throw Error("{}", DumpJson(*failure));
      if (!chunk.Objects("choices").empty()) {
        const size_t end = line.data() + line.size() - exchange.response.data();
        chunks.push_back(std::ranges::lower_bound(exchange.arrivals, end, {}, &Exchange::Arrival::end)->time - sent);
      }
      if (const auto usage = chunk.Find<JsonObject>("usage")) {
        input_tokens = usage->Find<int64_t>("prompt_tokens").value_or(0);
        output_tokens = usage->Find<int64_t>("completion_tokens").value_or(0);
        counted = true;
      }
    }
    if (chunks.empty() || !counted) throw Error("The stream ended without {}", chunks.empty() ? "a choice" : "usage");
  } catch (const Error& failure) {
    error = failure.what();
  }
}

Json ComputeFigures(std::span<const RequestTiming> requests) {
  std::vector<double> ttft;
  std::vector<double> tpot;
  std::vector<double> itl;
  std::vector<double> e2el;
  int64_t input = 0;
  int64_t output = 0;
  for (const RequestTiming& request : requests) {
    if (!request.error.empty()) continue;
    const std::vector<double>& chunks = request.chunks;
    ttft.push_back(chunks.front());
    e2el.push_back(chunks.back());
    for (size_t i = 1; i < chunks.size(); ++i) itl.push_back(chunks[i] - chunks[i - 1]);
    if (request.output_tokens > 1) {
      tpot.push_back((chunks.back() - chunks.front()) / static_cast<double>(request.output_tokens - 1));
    }
    input += request.input_tokens;
    output += request.output_tokens;
  }
  const double duration = std::ranges::max_element(requests, {}, &RequestTiming::ended)->ended;
  Json figures = {{"completed", ttft.size()},
                  {"failed", requests.size() - ttft.size()},
                  {"duration", duration},
                  {"total_input_tokens", input},
                  {"total_output_tokens", output},
                  {"request_throughput", static_cast<double>(ttft.size()) / duration},
                  {"output_throughput", static_cast<double>(output) / duration},
                  {"total_token_throughput", static_cast<double>(input + output) / duration}};
  AddLatencies("ttft", ttft, figures);
  AddLatencies("tpot", tpot, figures);
  AddLatencies("itl", itl, figures);
  AddLatencies("e2el", e2el, figures);
  return figures;
}

double Percentile(std::vector<double> values, double percent) {
  std::ranges::sort(values);
  const double rank = percent / 100 * static_cast<double>(values.size() - 1);
  const auto below = static_cast<size_t>(rank);
  return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)], rank - static_cast<double>(below));
}

std::string FigureLabel(const std::string& name) {
  static const std::map<std::string_view, std::string_view> kWords = {{"duration", "duration (s)"},
                                                                      {"throughput", "throughput (/s)"},
                                                                      {"rate", "rate (%)"},
                                                                      {"ms", "(ms)"},
                                                                      {"ttft", "TTFT"},
                                                                      {"tpot", "TPOT"},
                                                                      {"itl", "ITL"},
                                                                      {"e2el", "E2EL"},
                                                                      {"spec", "draft"}};
  std::vector<std::string_view> words = SplitList(name, '_');
  std::erase(words, "decode");
  for (std::string_view& word : words) word = kWords.contains(word) ? kWords.at(word) : word;
  std::string label = fmt::format("{}", fmt::join(words, " "));
  label[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(label[0])));
  return label;
}

}  // namespace winnow
