//! The instruction sets by name.

use std::fmt;

/// A set of vector instructions that the kernels are compiled for. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instructions {
    /// AVX-512 with byte dot products: Intel from Cascade Lake, AMD from Zen 4.
    Avx512Vnni,
    /// AVX2 with byte dot products: Intel from Alder Lake, AMD from Zen 5.
    AvxVnni,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// NEON with byte dot products: Apple silicon, and Arm's cores from Cortex-A55 and Neoverse N1.
    Neon,
    /// Nothing beyond the target's baseline. This is many times slower.
    Portable,
}

impl Instructions {
    /// The sets that this processor has, fastest first. The last is always [`Self::Portable`].
    pub fn available() -> Vec<Self> {
        let all = [Self::Avx512Vnni, Self::AvxVnni, Self::Avx2, Self::Neon, Self::Portable];
        all.into_iter().filter(|set| set.is_available()).collect()
    }

    pub(super) fn is_available(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512vl")
                    && is_x86_feature_detected!("avx512vnni")
            }
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => Self::Avx2.is_available() && is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => {
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
            }
            #[cfg(target_arch = "aarch64")]
            Self::Neon => std::arch::is_aarch64_feature_detected!("dotprod"),
            _ => self == Self::Portable,
        }
    }
}

impl fmt::Display for Instructions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Avx512Vnni => "AVX-512 VNNI",
            Self::AvxVnni => "AVX-VNNI",
            Self::Avx2 => "AVX2",
            Self::Neon => "NEON",
            Self::Portable => "portable",
        })
    }
}
