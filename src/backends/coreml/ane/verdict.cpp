#include "backends/coreml/ane/verdict.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"

namespace pd::ane {

std::optional<Verdict> read_verdict(const std::filesystem::path& file, const std::string& system) {
  try {
    const Json json = read_json_object(file);
    if (json.at("system") != system) return std::nullopt;
    Verdict verdict = {.system = system};
    json.at("stage").get_to(verdict.stage);
    json.at("error").get_to(verdict.error);
    json.at("missed_deadline_ms").get_to(verdict.missed_deadline_ms);
    json.at("load_ms").get_to(verdict.load_ms);
    json.at("placement_unknown").get_to(verdict.placement.unknown);
    json.at("neural_engine").get_to(verdict.placement.neural_engine);
    json.at("gpu").get_to(verdict.placement.gpu);
    json.at("cpu").get_to(verdict.placement.cpu);
    json.at("ops_elsewhere").get_to(verdict.placement.ops_elsewhere);
    return verdict;
  } catch (const Error&) {
    return std::nullopt;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

void write_verdict(const std::filesystem::path& file, const Verdict& verdict) {
  const Json json = {{"system", verdict.system},
                     {"stage", verdict.stage},
                     {"error", verdict.error},
                     {"missed_deadline_ms", verdict.missed_deadline_ms},
                     {"load_ms", verdict.load_ms},
                     {"placement_unknown", verdict.placement.unknown},
                     {"neural_engine", verdict.placement.neural_engine},
                     {"gpu", verdict.placement.gpu},
                     {"cpu", verdict.placement.cpu},
                     {"ops_elsewhere", verdict.placement.ops_elsewhere}};
  // An error may quote any bytes that a framework printed.
  write_file(file, json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace pd::ane
