#include "program/open_sizes.h"

#include <algorithm>
#include <numeric>

#include "program/read.h"

namespace ci8 {
namespace {

using namespace saved;

constexpr int64_t kLargestExample = 4096;
constexpr int64_t kFarthestAdvice = 1024;
constexpr int kDeepest = 16;
// For all the tables of one region at one size.
constexpr double kMostTableBytes = 1 << 29, kMostTableWork = 1 << 30;

int ResultIndex(const Json& json, const Formulas& formulas) {
  return Integer(json, 0, static_cast<int64_t>(formulas.count()) - 1);
}

// Replaces each reference to a formula with its value, or with the range of its table.
class Filling {
 public:
  Filling(const Formulas& formulas, const Sizes& sizes)
      : formulas_(formulas), scalars_(formulas.Evaluate(sizes)) {}

  Json Filled(const Json& json, int depth = 0) {
    if (!json.is_structured()) return json;
    Require(depth < kDeepest, "its header is nested too deeply");
    if (json.contains("formula")) return Number(json.at("formula"));
    Json filled = json.is_array() ? Json::array() : Json::object();
    for (auto item = json.begin(); item != json.end(); ++item) {
      if (json.is_array()) {
        filled.push_back(Filled(*item, depth + 1));
      } else if (item.key() != "formulas") {
        filled[item.key()] = Filled(*item, depth + 1);
      }
    }
    return filled.contains("elements") ? Table(filled) : filled;
  }

  std::vector<char> TakeTables() { return std::move(tables_); }

 private:
  int64_t Number(const Json& json) const {
    const double value = scalars_[ResultIndex(json, formulas_)];
    Require(std::abs(value) < 0x1p53 && value == std::floor(value), "a number is out of range");
    return value;
  }

  Json Table(const Json& json) {
    const int result = ResultIndex(json.at("elements"), formulas_);
    const DType dtype = OneOf<DType>(json.at("dtype"), kDTypeNames);
    std::vector<int64_t> shape;
    double count = 1;
    for (const Json& size : List(json.at("shape"))) {
      count *= shape.emplace_back(Integer(size, 0, INT32_MAX));
    }
    work_ += count * (1 + formulas_.VaryingIn(result).size());
    const int64_t offset = tables_.size();
    Require(offset + count * SizeOf(dtype) <= kMostTableBytes && work_ <= kMostTableWork,
            "a table is too large");
    const int64_t bytes = count * SizeOf(dtype);
    tables_.resize(offset + RoundUp(bytes, kConstantAlignment));
    if (bytes > 0) formulas_.Tabulate(result, scalars_, shape, dtype, tables_.data() + offset);
    return {{"offset", offset}, {"size", bytes}, {"made", true}};
  }

  const Formulas& formulas_;
  const std::vector<double> scalars_;
  std::vector<char> tables_;
  double work_ = 0;
};

std::string_view OwnConstants(const Json& region, std::string_view constants) {
  const Constant range = ReadRange(region.at("constants"), constants.size());
  return constants.substr(range.offset, range.size);
}

const Json& Field(const Json& json, const char* key) {
  static const Json missing;
  return json.contains(key) ? json.at(key) : missing;
}

Mark MarkOf(const Json& json, const char* key) {
  const Json& formula = Field(Field(json, key), "formula");
  return formula.is_number_integer() ? formula.get<int>() + 1 : 0;
}

void MarkMode(const Json& json, Mode& mode) {
  mode.open = {MarkOf(json, "size"), MarkOf(json, "pixel"), MarkOf(json, "channel"),
               MarkOf(json, "table")};
}

void MarkView(const Json& json, View& view) {
  view.open = {MarkOf(json, "pixel"), MarkOf(json, "channel")};
  MarkMode(Field(json, "pixel_table"), view.pixel_table);
  for (size_t axis = 0; axis < view.axes.size(); ++axis) {
    for (size_t i = 0; i < view.axes[axis].size(); ++i)
      MarkMode(json.at("axes").at(axis).at(i), view.axes[axis][i]);
  }
}

void MarkAxis(const Json& json, Axis& axis) {
  axis.open = {MarkOf(json, "size"), MarkOf(json, "pad_before"), MarkOf(json, "pad_after")};
}

// `json` is what the region was read from, before it was filled.
Region Marked(const Json& json, Region region) {
  const Json& tensors = json.at("tensors");
  for (size_t i = 0; i < region.tensors.size(); ++i) {
    Tensor& tensor = region.tensors[i];
    const Mark channels = MarkOf(tensors.at(i), "channels");
    // Rounded up, a pitch is another number than the channels.
    const Mark padded = -MarkOf(tensors.at(region.HostOf(i)), "channels");
    tensor.open = {MarkOf(tensors.at(i), "height"), MarkOf(tensors.at(i), "width"), channels,
                   tensor.in_arena() ? padded : channels};
  }
  for (size_t i = 0; i < region.layers.size(); ++i) {
    const Json& saved = json.at("layers").at(i);
    Layer& layer = region.layers[i];
    MarkAxis(Field(Field(saved, "window"), "y"), layer.window.y);
    MarkAxis(Field(Field(saved, "window"), "x"), layer.window.x);
    for (size_t view = 0; view < layer.views.size(); ++view)
      MarkView(saved.at("views").at(view), layer.views[view]);
    MarkView(Field(saved, "result"), layer.result);
  }
  return region;
}

}  // namespace

OpenSizes::OpenSizes(const Json& json)
    : name_(json.at("name").get<std::string>()),
      formulas_(json.at("formulas"), List(json.at("sizes")).size(), {}) {
  for (const Json& size : json.at("sizes")) {
    names_.push_back(size.at("name").get<std::string>());
    inputs_.push_back(size.at("input").get<std::string>());
    example_.push_back(Integer(size.at("example"), 1, kLargestExample));
  }
  for (const Json& rule : List(json.at("rules"))) {
    const int holds = ResultIndex(rule.at("holds"), formulas_);
    rules_.push_back({holds, rule.at("text").get<std::string>(), formulas_.SizesIn(holds)});
  }
}

std::string OpenSizes::Refusal(const Sizes& sizes, const std::vector<int>& which) const {
  std::string text;
  for (size_t i = 0; i < which.size(); ++i) {
    const std::string& input = inputs_[which[i]];
    if (i == 0) text = Concat("input '", input, "' cannot have ");
    if (i > 0) text += input == inputs_[which[i - 1]] ? " and " : " while '" + input + "' has ";
    text += Concat(names_[which[i]], " ", sizes[which[i]]);
  }
  return text.empty() ? "the model cannot take these sizes" : text;
}

// The first value after sizes[which], by steps of `step`, that keeps the rules on this size alone.
std::optional<int64_t> OpenSizes::Next(Sizes sizes, int which, int step) const {
  for (int64_t distance = 1; distance <= kFarthestAdvice && (sizes[which] += step) > 0;
       ++distance) {
    const std::vector<double> results = formulas_.Evaluate(sizes);
    const bool fits = std::all_of(rules_.begin(), rules_.end(), [&](const Rule& rule) {
      return results[rule.holds] == 1 || rule.sizes != std::vector<int>{which};
    });
    if (fits) return sizes[which];
  }
  return std::nullopt;
}

std::string OpenSizes::Nearest(const Sizes& sizes, int which) const {
  std::string found;
  for (const int step : {-1, 1}) {
    if (const auto size = Next(sizes, which, step))
      found += Concat(found.empty() ? "" : " or ", *size);
  }
  return found.empty() ? "" : ". The nearest that it can have is " + found;
}

Sizes OpenSizes::UpTo(int64_t most) const {
  Sizes sizes = example_;
  for (size_t i = 0; i < sizes.size(); ++i) {
    sizes[i] = most + 1;
    sizes[i] = Next(sizes, i, -1).value_or(example_[i]);
  }
  return sizes;
}

void OpenSizes::Check(const Sizes& sizes) const {
  if (sizes.size() != names_.size()) {
    throw UsageError(Concat("expected ", names_.size(), " open sizes, and got ", sizes.size()));
  }
  for (int i = 0; i < static_cast<int>(sizes.size()); ++i) {
    if (sizes[i] < 0 || sizes[i] > kMaxExtent) {
      throw UsageError(Concat(Refusal(sizes, {i}), ": it must be from 0 to ", kMaxExtent));
    }
  }
  const std::vector<double> results = formulas_.Evaluate(sizes);
  for (const Rule& rule : rules_) {
    if (results[rule.holds] == 1) continue;
    throw UsageError(Concat(Refusal(sizes, rule.sizes), ": ", rule.text,
                            rule.sizes.size() == 1 ? Nearest(sizes, rule.sizes[0]) : ""));
  }
}

OpenRegion::OpenRegion(Json json, std::string_view constants, const OpenSizes& sizes)
    : json_(std::make_unique<Json>(std::move(json))),
      constants_(constants),
      sizes_(sizes),
      formulas_(json_->at("formulas"), sizes.example().size(), OwnConstants(*json_, constants)) {}

OpenRegion::~OpenRegion() = default;

Region OpenRegion::Fill(const Sizes& sizes, bool may_be_empty) const {
  Filling filling(formulas_, sizes);
  const Json filled = filling.Filled(*json_);
  return ReadRegion(filled, constants_, filling.TakeTables(), may_be_empty);
}

Region OpenRegion::BindUpTo(int64_t most) const {
  for (; most > 1; most /= 2) {
    try {
      if (Region region = Bind(sizes_.UpTo(most)); region.any_size) return region;
    } catch (const UsageError&) {
      // A rule on several sizes, or a limit of the engine, is broken.
    }
  }
  Region example = BindExample();
  example.any_size = std::make_shared<const Region>(Marked(*json_, example));
  return example;
}

Region OpenRegion::Bind(const Sizes& sizes) const {
  sizes_.Check(sizes);
  try {
    Region region = Fill(sizes, true);
    // An empty tensor may have changed its layers.
    if (region.layers.size() == json_->at("layers").size() &&
        region.tensors.size() == json_->at("tensors").size()) {
      region.any_size = std::make_shared<const Region>(Marked(*json_, region));
    }
    return region;
  } catch (const Damaged& error) {
    std::vector<int> all(sizes.size());
    std::iota(all.begin(), all.end(), 0);
    throw UsageError(Concat(sizes_.Refusal(sizes, all), ": for the engine, ", error.why));
  }
}

}  // namespace ci8
