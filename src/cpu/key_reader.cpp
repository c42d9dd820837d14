#include "cpu/key_reader.hpp"

#include <algorithm>

#include "cpu/float_vectors.hpp"
#include "cpu/levels.hpp"

namespace spanattn::cpu {

KeyReader::KeyReader(const Problem& problem) : problem_(problem), stored_(problem) {
  if (stored_.format != KeyFormat::kPlain) {
    widened_ = std::make_unique<Problem>(problem);
    const auto tile_of = [&](std::vector<float>& room, int size) {
      room.resize(size_t{kTileColumns} * size);
      return TokenTensor{room.data(), SPANATTN_FLOAT32, 1, kTileColumns, problem.k.heads, size, 0, size, 0, 1};
    };
    widened_->k = tile_of(keys_, problem.q.size);
    widened_->v = tile_of(values_, problem.v.size);
    for (int n = 0; n < kTileColumns; ++n) places_[n].token = n;
  }
  const Problem& seen = widened_ ? *widened_ : problem;
  kernel_.reset(current_level().kernels_for(seen.k.dtype).new_forward(seen));
}

void KeyReader::pack(int index, const Rows& rows, Tile tile, int members) {
  if (!widened_) return kernel_->pack(index, tile, members);
  const int head = rows.heads.begin / (problem_.q.heads / problem_.k.heads);
  for (int n = 0; n < tile.columns.size(); ++n) {
    const Pages::Place place =
        tile.places != nullptr ? tile.places[n] : Pages::Place{rows.sequence.batch, tile.columns.begin + n};
    widen(place, rows.sequence.index, head, keys_.data() + ptrdiff_t{n} * problem_.q.size,
          values_.data() + ptrdiff_t{n} * problem_.v.size);
  }
  tile.places = places_.data();
  tile.next_columns = {};
  kernel_->pack(index, tile, members);
}

void KeyReader::widen(Pages::Place place, int sequence, int head, float* key, float* value) const {
  const TokenTensor& v = problem_.v;
  if (stored_.format == KeyFormat::kE4m3) {
    read_vector(problem_.k, place, head, key, stored_.k_scale.at(sequence, head));
    return read_vector(v, place, head, value, stored_.v_scale.at(sequence, head));
  }
  if (stored_.format == KeyFormat::kSplit) {
    read_vector(v, place, head, key);
    read_vector(problem_.k, place, head, key + v.size);
  } else {
    const MlaToken token(problem_.k, stored_.format == KeyFormat::kMla584, place);
    for (int n = 0; n < token.channels(); ++n)
      key[n] = static_cast<float>(rounded<Bfloat16>(static_cast<float>(E4m3{token.bytes[n]}) * token.scale(n / 64)));
    for (int n = 0; n < kMlaTailChannels; ++n) key[token.channels() + n] = static_cast<float>(token.tail()[n]);
  }
  std::copy_n(key, v.size, value);
}

}  // namespace spanattn::cpu
