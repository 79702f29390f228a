//! A program's buffers and parameters on the GPU, which its operations refer to by their indices.

use std::io;
use std::sync::Arc;

use flowrig_device::parameters::HostParameters;
use flowrig_program::{NormId, Program};

use crate::geometry::{MAX_HEAD_SIZE, padded};
use crate::matrix::Matrix;
use crate::stream::Stream;
use crate::weights::Linear;

pub(crate) struct Norm {
    pub gains: wgpu::Buffer,
    pub len: usize,
    pub epsilon: f32,
    /// Where it starts in [`Model::head_norms`], if it is short enough to be there.
    place: usize,
}

/// Each list is in the order of the program's list of the same name.
pub(crate) struct Model {
    pub program: Arc<Program>,
    pub buffers: Vec<Matrix>,
    pub linears: Vec<Linear>,
    pub norms: Vec<Norm>,
    pub vectors: Vec<wgpu::Buffer>,
    pub vector_lens: Vec<usize>,
    /// This has the epsilon and then the gains of each norm that is no longer than a head, so that one binding serves a
    /// kernel with several norms. Its first word belongs to none.
    pub head_norms: wgpu::Buffer,
}

impl Model {
    pub fn load(
        stream: &mut Stream,
        program: Arc<Program>,
        buffers: Vec<Matrix>,
        HostParameters { linears, gains, vectors }: HostParameters,
    ) -> io::Result<Self> {
        let mut norms = Vec::new();
        let mut head_norms = vec![0.0];
        for (mut gains, norm) in gains.into_iter().zip(&program.norms) {
            let place = head_norms.len();
            if norm.len <= MAX_HEAD_SIZE {
                head_norms.push(norm.epsilon);
                head_norms.extend(&gains);
            }
            gains.resize(padded(norm.len), 0.0);
            norms.push(Norm { gains: stream.buffer_of(&gains)?, len: norm.len, epsilon: norm.epsilon, place });
        }
        let vector_lens = vectors.iter().map(Vec::len).collect();
        let vectors = vectors.iter().map(|values| stream.buffer_of(values)).collect::<io::Result<_>>()?;
        let linears = linears.map(|reader| Linear::load(stream, &reader)).collect::<io::Result<_>>()?;
        Ok(Self { program, buffers, linears, norms, vectors, vector_lens, head_norms: stream.buffer_of(&head_norms)? })
    }

    /// Returns where the norm of a head of `len` channels starts in `head_norms`, or zero if it has none.
    pub fn head_norm(&self, norm: Option<NormId>, len: usize) -> usize {
        assert!(len <= MAX_HEAD_SIZE && norm.is_none_or(|id| self.norms[id].len == len));
        norm.map_or(0, |id| self.norms[id].place)
    }
}
