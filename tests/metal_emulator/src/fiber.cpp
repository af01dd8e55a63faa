#include "fiber.h"

namespace emulator {

#if defined(__x86_64__)

// The frame holds six registers, the return address, and the gap that a call would leave on the stack.
constexpr int kFrameWords = 8, kReturnWord = 6;

// It ends with a jump, since the processor would predict a return to go back into the fiber that has just left.
asm(R"(
  .pushsection .text
  .globl switch_context
  .hidden switch_context
switch_context:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp, rax
  pop %\r
  .endr
  jmp *%rax
  .popsection
)");

#elif defined(__aarch64__)

constexpr int kFrameWords = 20, kReturnWord = 11;

asm(R"(
  .macro each_pair op
  \op x19, x20, [sp, 0]
  \op x21, x22, [sp, 16]
  \op x23, x24, [sp, 32]
  \op x25, x26, [sp, 48]
  \op x27, x28, [sp, 64]
  \op x29, x30, [sp, 80]
  \op d8, d9, [sp, 96]
  \op d10, d11, [sp, 112]
  \op d12, d13, [sp, 128]
  \op d14, d15, [sp, 144]
  .endm

  .pushsection .text
  .balign 4
  .globl switch_context
  .hidden switch_context
switch_context:
  sub sp, sp, 160
  each_pair stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  each_pair ldp
  add sp, sp, 160
  ret
  .popsection
)");

#else
#error "The emulator switches fibers only on x86-64 and AArch64."
#endif

Context make_context(char* top, void (*body)()) {
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  frame[kReturnWord] = reinterpret_cast<void*>(body);
  return frame;
}

}  // namespace emulator
