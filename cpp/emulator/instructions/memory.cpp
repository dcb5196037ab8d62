// Loads, stores and asynchronous copies.
#include <algorithm>
#include <cstring>

#include "emulator/decoder.h"
#include "emulator/errors.h"

namespace voxconv::emulator {
namespace {

enum class Space { kGeneric, kGlobal, kShared, kParam };

// Where the block's own spaces appear among generic addresses: below every global region.
constexpr uint64_t kWindowSize = uint64_t{1} << 32;
constexpr uint64_t kSharedWindow = 1 * kWindowSize;
constexpr uint64_t kParamWindow = 2 * kWindowSize;
static_assert(kParamWindow + kWindowSize <= GlobalMemory::kRegionSpacing);

Space take_space(Decoder& decoder) {
  const std::string_view name = decoder.take_any({"global", "shared", "param"});
  return name == "global"   ? Space::kGlobal
         : name == "shared" ? Space::kShared
         : name == "param"  ? Space::kParam
                            : Space::kGeneric;
}

// None of these changes a result when there is no cache and one thread runs at a time.
void take_hints(Decoder& decoder) {
  while (!decoder
              .take_any({"ca", "cg", "cs", "lu", "nc", "wb", "L2::64B", "L2::128B", "L2::256B",
                         "volatile", "relaxed", "acquire", "release", "cta", "gpu", "sys"})
              .empty()) {
  }
}

// One warp-wide access. It finds each lane's bytes, and counts the traffic.
class Request {
 public:
  Request(Warp& warp, int size, Access access) : warp_(warp), size_(size), access_(access) {}
  Request(const Request&) = delete;
  ~Request() { end_phase(); }

  std::byte* locate(int lane, Space space, uint64_t address) {
    if (space == Space::kGeneric) {
      const uint64_t window = address / kWindowSize * kWindowSize;
      space = window == kSharedWindow  ? Space::kShared
              : window == kParamWindow ? Space::kParam
                                       : Space::kGlobal;
    }
    if (space == Space::kGlobal) {
      return global(lane, address, size_);
    }
    if (space == Space::kParam) {
      return parameter(lane, address % kWindowSize);
    }
    return warp_.block.shared.locate(warp_.thread(lane), use_bank(lane, address), size_, access_);
  }

  std::byte* global(int lane, uint64_t address, int bytes) {
    Device& device = warp_.block.device;
    Counters& counters = device.counters;
    (access_ == Access::kRead ? counters.global_bytes_read : counters.global_bytes_written) +=
        bytes;
    return device.memory.locate(warp_.thread(lane), address, bytes, size_, access_);
  }

  // Notes a shared address, and returns its offset. The hardware serves 128 bytes at a time, so
  // only lanes of the same phase can conflict.
  uint64_t use_bank(int lane, uint64_t address) {
    constexpr int kPhaseBytes = 128;
    if (const int phase = lane * size_ / kPhaseBytes; phase != phase_) {
      end_phase();
      phase_ = phase;
    }
    return phase_addresses_[phase_lanes_++] = address % kWindowSize;
  }

 private:
  std::byte* parameter(int lane, uint64_t offset) {
    const std::span<std::byte> bytes = warp_.block.parameters;
    if (access_ == Access::kWrite || offset + size_ > bytes.size() || (offset & (size_ - 1)) != 0) {
      throw Fault(warp_.thread(lane),
                  concat("invalid ", describe(access_, size_), " of the ", bytes.size(),
                         " bytes of parameters at byte offset ", offset));
    }
    return &bytes[offset];
  }

  void end_phase() {
    if (phase_lanes_ > 1) {
      warp_.block.device.counters.bank_conflicts +=
          bank_conflicts({phase_addresses_.data(), phase_lanes_}, size_);
    }
    phase_lanes_ = 0;
  }

  Warp& warp_;
  int size_;
  Access access_;
  int phase_ = 0;
  size_t phase_lanes_ = 0;
  Lanes phase_addresses_;
};

template <class Element, Access kAccess>
Operation transfer(Space space, Address address, const std::vector<Register>& registers) {
  return [=](Warp& warp, LaneMask mask) {
    Request request(warp, sizeof(Element) * registers.size(), kAccess);
    for_each_lane(mask, [&](int lane) {
      std::byte* bytes = request.locate(lane, space, address.of(warp, lane));
      for (const Register number : registers) {
        auto value = from_bits<Element>(warp[number][lane]);
        if constexpr (kAccess == Access::kRead) {
          std::memcpy(&value, bytes, sizeof(value));
          warp[number][lane] = to_bits(value);
        } else {
          std::memcpy(bytes, &value, sizeof(value));
        }
        bytes += sizeof(value);
      }
    });
  };
}

// ld and st.
template <Access kAccess>
Operation decode_transfer(Decoder& decoder) {
  const Space space = take_space(decoder);
  take_hints(decoder);
  std::vector<Register> registers;
  if (kAccess == Access::kRead) {
    registers = decoder.destinations();
  }
  const Address address = decoder.address();
  if (kAccess == Access::kWrite) {
    registers = decoder.sources();
  }
  if (registers.size() > 1) {
    decoder.expect(concat("v", registers.size()));
  }

  const auto build = [&]<class Element>(Element) {
    const int size = sizeof(Element) * registers.size();
    if (!std::has_single_bit(registers.size()) || size > 16) {
      decoder.fail("its vector is too wide");
    }
    if (space == Space::kShared || space == Space::kGeneric) {
      decoder.note_shared_access(size);
    }
    return transfer<Element, kAccess>(space, address, registers);
  };
  if (decoder.take("f32")) {
    return build(uint32_t{});
  }
  if (const std::string_view byte = decoder.take_any({"s8", "u8", "b8"}); !byte.empty()) {
    return byte == "s8" ? build(int8_t{}) : build(uint8_t{});
  }
  return with_integer_type(decoder, build);
}

Operation decode_cvta(Decoder& decoder) {
  decoder.expect("u64");
  const bool to_space = decoder.take("to");
  const Space space = take_space(decoder);
  const uint64_t window = space == Space::kShared  ? kSharedWindow
                          : space == Space::kParam ? kParamWindow
                                                   : 0;
  return lanewise<uint64_t>(
      decoder, [=](uint64_t address) { return to_space ? address - window : address + window; });
}

Operation commit_group() {
  return [](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) { ++warp.copy_queues[lane].committed_groups; });
  };
}

// Ends the copies of all committed groups but the latest `pending`.
Operation wait_group(int pending) {
  return [pending](Warp& warp, LaneMask mask) {
    for_each_lane(mask, [&](int lane) {
      CopyQueue& queue = warp.copy_queues[lane];
      auto copy = queue.copies.begin();
      for (; copy != queue.copies.end() && copy->group < queue.committed_groups - pending; ++copy) {
        warp.block.shared.end_copy(warp.thread(lane), copy->address, copy->size);
      }
      queue.copies.erase(queue.copies.begin(), copy);
    });
  };
}

// Reads the first `source size` bytes from global memory, and fills the rest with zeros.
Operation start_copy(Decoder& decoder) {
  decoder.expect("shared");
  decoder.expect("global");
  const bool bypasses_l1 = decoder.take("cg");
  take_hints(decoder);
  const Address destination = decoder.address();
  const Address source = decoder.address();
  const int size = decoder.immediate();
  if (size != 16 && (bypasses_l1 || (size != 4 && size != 8))) {
    decoder.fail("its size is not allowed");
  }
  const Register source_size = decoder.has_operand() ? decoder.source() : decoder.constant(size);
  decoder.note_shared_access(size);

  return [=](Warp& warp, LaneMask mask) {
    Request request(warp, size, Access::kRead);
    for_each_lane(mask, [&](int lane) {
      const auto bytes = from_bits<uint32_t>(warp[source_size][lane]);
      if (bytes > static_cast<uint32_t>(size)) {
        throw Fault(warp.thread(lane), concat("its source size is ", bytes));
      }
      const uint64_t offset = request.use_bank(lane, destination.of(warp, lane));
      std::byte* target = warp.block.shared.begin_copy(warp.thread(lane), offset, size);
      std::memset(target, 0, size);
      if (bytes != 0) {
        std::memcpy(target, request.global(lane, source.of(warp, lane), bytes), bytes);
      }
      CopyQueue& queue = warp.copy_queues[lane];
      queue.copies.push_back({offset, size, queue.committed_groups});
    });
  };
}

Operation decode_cp(Decoder& decoder) {
  decoder.expect("async");
  if (decoder.take("commit_group")) {
    return commit_group();
  }
  if (decoder.take("wait_group")) {
    return wait_group(decoder.immediate());
  }
  if (decoder.take("wait_all")) {
    return [commit = commit_group(), wait = wait_group(0)](Warp& warp, LaneMask mask) {
      commit(warp, mask);
      wait(warp, mask);
    };
  }
  return start_copy(decoder);
}

}  // namespace

void add_memory_opcodes(OpcodeTable& table) {
  table.insert({
      {"cp", decode_cp},
      {"cvta", decode_cvta},
      {"ld", decode_transfer<Access::kRead>},
      {"st", decode_transfer<Access::kWrite>},
  });
}

}  // namespace voxconv::emulator
