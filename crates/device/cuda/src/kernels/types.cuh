// The plain types of all kernels. NVRTC has no standard headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// What tensor cores multiply. `Element` in operand.rs has the same numbers.
enum Element { BF16, F16, INT8, FP8 };

template <Element ELEMENT> struct SumOf { using Type = float; };
template <> struct SumOf<INT8> { using Type = int; };
template <Element ELEMENT> using Sum = typename SumOf<ELEMENT>::Type;

// These are aligned to their size, so that one instruction loads or stores them.
struct alignas(8) Words2 { u32 at[2]; };
struct alignas(16) Words4 { u32 at[4]; };
struct alignas(8) Floats2 { float at[2]; };
struct alignas(16) Floats4 { float at[4]; };
