//! The indices by which operations refer to the lists of a [`Program`](crate::Program).

/// An index into `Program::buffers`.
pub type BufferId = usize;
/// An index into `Program::linears`.
pub type LinearId = usize;
/// An index into `Program::norms`.
pub type NormId = usize;
/// An index into `Program::vectors`.
pub type VectorId = usize;
/// An index into `Program::mixtures`.
pub type MixtureId = usize;
/// An index into `Program::paged_caches`.
pub type PagedCacheId = usize;
/// An index into `Program::state_caches`.
pub type StateCacheId = usize;
