// float32 arithmetic and comparison. An .approx instruction is computed at full accuracy.
#include <cfenv>
#include <cmath>

#include "emulator/decoder.h"

namespace voxconv::emulator {
namespace {

float flush_subnormal(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0f, value) : value;
}

// Runs `operation` in the rounding mode that the modifiers ask for.
Operation with_rounding(Decoder& decoder, Operation operation) {
  const std::string_view name = decoder.take_any({"rn", "rz", "rm", "rp", "approx", "full"});
  if (name != "rz" && name != "rm" && name != "rp") {
    return operation;
  }
  const int mode = name == "rz" ? FE_TOWARDZERO : name == "rm" ? FE_DOWNWARD : FE_UPWARD;
  return [mode, operation = std::move(operation)](Warp& warp, LaneMask mask) {
    std::fesetround(mode);
    operation(warp, mask);
    std::fesetround(FE_TONEAREST);
  };
}

template <class... Floats>
Operation arithmetic(Decoder& decoder, float (*function)(Floats...)) {
  decoder.expect("f32");
  if (!decoder.take("ftz")) {
    return with_rounding(decoder, lanewise<Floats...>(decoder, function));
  }
  return with_rounding(decoder, lanewise<Floats...>(decoder, [function](Floats... values) {
                         return flush_subnormal(function(flush_subnormal(values)...));
                       }));
}

template <auto kFunction>
Operation arithmetic(Decoder& decoder) {
  return arithmetic(decoder, +kFunction);
}

// A comparison that ends in `u` also holds when either side is NaN.
Operation decode_setp(Decoder& decoder) {
  decoder.expect("f32");
  const std::string_view name = decoder.take_any(
      {"eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan"});
  if (name.empty()) {
    decoder.fail("its comparison is unknown");
  }
  const std::string_view test = name.substr(0, 2);
  const bool if_nan = name == "nan" || name.ends_with('u');
  const bool if_less = name == "num" || test == "ne" || test.starts_with('l');
  const bool if_greater = name == "num" || test == "ne" || test.starts_with('g');
  const bool if_equal = name == "num" || test == "eq" || test == "le" || test == "ge";
  return lanewise<float, float>(decoder, [=](float a, float b) {
    return a < b ? if_less : a > b ? if_greater : a == b ? if_equal : if_nan;
  });
}

}  // namespace

void add_float_opcodes(OpcodeTable& table) {
  table.insert({
      {"abs", arithmetic<[](float a) { return std::fabs(a); }>},
      {"add", arithmetic<[](float a, float b) { return a + b; }>},
      {"copysign", arithmetic<[](float sign, float b) { return std::copysign(b, sign); }>},
      {"div", arithmetic<[](float a, float b) { return a / b; }>},
      {"ex2", arithmetic<[](float a) { return std::exp2(a); }>},
      {"fma", arithmetic<[](float a, float b, float c) { return std::fma(a, b, c); }>},
      {"max", arithmetic<[](float a, float b) { return std::fmax(a, b); }>},
      {"min", arithmetic<[](float a, float b) { return std::fmin(a, b); }>},
      {"mul", arithmetic<[](float a, float b) { return a * b; }>},
      {"neg", arithmetic<[](float a) { return -a; }>},
      {"rcp", arithmetic<[](float a) { return 1.0f / a; }>},
      {"setp", decode_setp},
      {"sqrt", arithmetic<[](float a) { return std::sqrt(a); }>},
      {"sub", arithmetic<[](float a, float b) { return a - b; }>},
  });
}

}  // namespace voxconv::emulator
