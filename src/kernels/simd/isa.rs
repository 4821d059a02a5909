//! The choice of an instruction set at run time.

#[cfg(target_arch = "aarch64")]
use super::neon::{Neon, NeonDot};
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{
    avx2::{Avx2, Avx2Vnni},
    avx512::{Avx512, Avx512Vnni},
};
use crate::error::{Result, fail};

/// An instruction set that this CPU has, and its extension for integer dot products if that is used.
#[derive(Debug, Clone, Copy)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512, Option<Avx512Vnni>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2, Option<Avx2Vnni>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon, Option<NeonDot>),
    Portable(Portable),
}

impl Isa {
    /// Fastest first.
    pub fn available() -> Vec<Isa> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().zip(Avx512Vnni::detect()).map(|(s, dot)| Isa::Avx512(s, Some(dot))),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(|s| Isa::Avx512(s, None)),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().zip(Avx2Vnni::detect()).map(|(s, dot)| Isa::Avx2(s, Some(dot))),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(|s| Isa::Avx2(s, None)),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().zip(NeonDot::detect()).map(|(s, dot)| Isa::Neon(s, Some(dot))),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(|s| Isa::Neon(s, None)),
            Some(Isa::Portable(Portable)),
        ];
        detected.into_iter().flatten().collect()
    }

    /// The one that `NEXTOK_ISA` names, or else the fastest.
    pub fn from_environment() -> Result<Isa> {
        let available = Self::available();
        let wanted = std::env::var_os("NEXTOK_ISA").unwrap_or_default();
        if let Some(&isa) = available.iter().find(|isa| wanted.is_empty() || wanted.eq_ignore_ascii_case(isa.name())) {
            return Ok(isa);
        }
        let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
        fail!(Device, "NEXTOK_ISA is {wanted:?}, but this CPU offers only {}; name one or unset it", names.join(", "))
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_, dot) => dot.map_or("avx512", |_| "avx512-vnni"),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_, dot) => dot.map_or("avx2", |_| "avx2-vnni"),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_, dot) => dot.map_or("neon", |_| "neon-dot"),
            Isa::Portable(_) => "portable",
        }
    }
}

/// `dispatch!(isa, |s| body)` compiles `body` once for each [`Simd`](super::Simd), and runs the one that `isa` names.
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {{
        use $crate::kernels::simd::{Isa, enabled};
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($s, _) => enabled!($s, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($s, _) => enabled!($s, $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($s, _) => enabled!($s, $body),
            Isa::Portable($s) => enabled!($s, $body),
        }
    }};
}

/// As [`dispatch`], for each [`Dot`](super::Dot).
macro_rules! dispatch_dot {
    ($isa:expr, |$d:ident| $body:expr) => {{
        use $crate::kernels::simd::{Isa, enabled};
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_, Some($d)) => enabled!($d, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($d, None) => enabled!($d, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_, Some($d)) => enabled!($d, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($d, None) => enabled!($d, $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_, Some($d)) => enabled!($d, $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($d, None) => enabled!($d, $body),
            Isa::Portable($d) => enabled!($d, $body),
        }
    }};
}

pub(crate) use {dispatch, dispatch_dot};
