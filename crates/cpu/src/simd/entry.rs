//! Functions that run their argument compiled for some target features.
//!
//! Each is in a module of its own because the compiler makes one unit of code for each module. The wide kernels are
//! most of this crate's build time: this way they compile side by side, and not again after a change elsewhere.

macro_rules! entries {
    ($($name:ident for $architecture:literal with $features:literal;)*) => {$(
        #[cfg(target_arch = $architecture)]
        pub mod $name {
            #[target_feature(enable = $features)]
            pub fn run<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
        }
    )*};
}

entries! {
    avx2 for "x86_64" with "avx2,fma,f16c";
    wide_avx2 for "x86_64" with "avx2,fma,f16c";
    wide_vnni for "x86_64" with "avx2,fma,f16c,avxvnni";
    wide_avx512 for "x86_64" with "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni";
    neon for "aarch64" with "neon,dotprod";
}
