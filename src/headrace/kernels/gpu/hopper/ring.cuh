// Shared memory holds the stages, results on their way out, and two barriers for each stage.
template <int kCount, int kBytes, int kOutgoing>
struct ProductRing {
  u32 shared;
  int stage = 0, parity = 0;

  DEVICE u32 boxes() const { return shared + stage * kBytes; }
  DEVICE u32 outgoing() const { return shared + kCount * kBytes; }
  DEVICE u32 filled() const { return outgoing() + kOutgoing + stage * 16; }
  DEVICE u32 emptied() const { return filled() + 8; }
  DEVICE void advance() {
    if (++stage == kCount) stage = 0, parity ^= 1;
  }
};
