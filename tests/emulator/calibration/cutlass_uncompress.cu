// What 2:4 metadata means, by the host code that CUTLASS tests its own sparse GEMMs against.
#include <cutlass/layout/matrix.h>
#include <cutlass/util/host_uncompress.h>

template <class Element>
void uncompress(Element* dense, Element* kept, uint32_t* metadata, int m, int k) {
  using Rows = cutlass::layout::RowMajor;
  const int words = k * cutlass::sizeof_bits<Element>::value / 256;
  cutlass::uncompress<Element, Rows, uint32_t, Rows>({dense, k}, {kept, k / 2}, {metadata, words}, m, k);
}

extern "C" {
void s8(int8_t* dense, int8_t* kept, uint32_t* metadata, int m, int k) { uncompress(dense, kept, metadata, m, k); }
void s4(cutlass::int4b_t* dense, cutlass::int4b_t* kept, uint32_t* metadata, int m, int k) {
  uncompress(dense, kept, metadata, m, k);
}
}
