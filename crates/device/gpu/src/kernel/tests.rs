//! Translates every kernel for every API, since the tests that run kernels reach only Vulkan.

use flowrig_quant::groups::Codes;
use flowrig_quant::int4;
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::*;
use crate::features::Cooperative;

const PLAIN: Features = Features { f16: true, subgroups: true, integer_dot: true, cooperative: None };

fn kernels(features: Features) -> Vec<Kernel> {
    let mut kernels = vec![
        Kernel::Select,
        Kernel::Normalise { is_in_place: false },
        Kernel::Normalise { is_in_place: true },
        Kernel::LayerNorm { is_in_place: false },
        Kernel::Map { is_in_place: true },
        Kernel::Pool,
        Kernel::SumSquares,
        Kernel::Pick { has_sigmoids: false },
        Kernel::Pick { has_sigmoids: true },
        Kernel::Combine,
        Kernel::Convolve,
        Kernel::Delta { key_size: 20 },
        Kernel::Mamba { key_size: 20 },
        Kernel::GatedNorm,
        Kernel::Gate,
        Kernel::MixStreams,
        Kernel::Inject,
        Kernel::CompareStreams,
        Kernel::Edit,
        Kernel::NameTokens,
        Kernel::Draw,
        Kernel::Score,
    ];
    kernels.extend([Unit::Memory, Unit::Integers, features.unit(false)].map(Kernel::Peak));
    let latent = (MAX_QUERY_SIZE - MAX_HEAD_SIZE, MAX_HEAD_SIZE, true);
    for (key_size, value_size, is_latent) in [(40, 24, false), (256, 256, false), (MAX_HEAD_SIZE, 72, false), latent] {
        let shape = HeadShape { heads: 6, kv_heads: 2, key_size, value_size, is_latent };
        kernels.extend([Kernel::Prepare, Kernel::Fold, Kernel::Merge, Kernel::Gather].map(|kernel| kernel(shape)));
    }
    let encoder = HeadShape { heads: 2, kv_heads: 2, key_size: 72, value_size: 72, is_latent: false };
    kernels.push(Kernel::SelfAttend(encoder));
    let indexer = HeadShape { heads: 6, kv_heads: 1, key_size: MAX_INDEX_HEAD_SIZE, value_size: 0, is_latent: false };
    kernels.extend([Kernel::Prepare, Kernel::IndexKeys, Kernel::IndexScores].map(|kernel| kernel(indexer)));
    kernels.extend([Kernel::IndexChoose, Kernel::ProjectHeads]);
    for (integers, is_fused) in [(false, false), (false, true), (true, false), (true, true)] {
        kernels.push(Kernel::Encode { integers, has_norm: is_fused, is_rotated: is_fused, is_reordered: is_fused });
    }
    let Codes::Four(linear) = Codes::linear(-8) else { unreachable!() };
    let mixed = Format { bits: 4, levels: int4::LEVELS, is_mixed: true, group: 64, ..Format::INT8 };
    let with_minima = Format { bits: 4, levels: linear, group: 16, has_minima: true, ..Format::F16 };
    for (format, is_routed) in [(Format::F16, false), (Format::INT8, true), (mixed, true), (with_minima, false)] {
        kernels.push(Kernel::Embed(format));
        let is_ungated = format.has_minima;
        kernels.extend(Tile::all(features).into_iter().map(|tile| Kernel::Product {
            format,
            tile,
            is_routed,
            is_ungated,
        }));
    }
    kernels
}

/// Validates each kernel, checks that it fits into `workgroup_bytes`, and has `write` translate it.
fn translate(
    features: Features,
    workgroup_bytes: u32,
    write: impl Fn(&naga::Module, &naga::valid::ModuleInfo) -> bool,
) {
    for kernel in kernels(features) {
        let source = kernel.source(features);
        let module = naga::front::wgsl::parse_str(&source)
            .unwrap_or_else(|error| panic!("{kernel:?}: {}", error.emit_to_string(&source)));
        let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
        let info = info.unwrap_or_else(|error| panic!("{kernel:?}: {}", error.emit_to_string(&source)));
        let used = module.global_variables.iter().filter(|(handle, variable)| {
            variable.space == naga::AddressSpace::WorkGroup && !info.get_entry_point(0)[*handle].is_empty()
        });
        let bytes: u32 =
            used.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx()).next_multiple_of(16)).sum();
        assert!(bytes <= workgroup_bytes, "{kernel:?} takes {bytes} bytes");
        assert!(write(&module, &info), "{kernel:?}");
    }
}

#[test]
fn every_kernel_translates_for_vulkan() {
    let with = |subgroup_size| Features {
        cooperative: Some(Cooperative { side: 16, subgroup_size, needs_scalars: false }),
        ..PLAIN
    };
    for (features, workgroup_bytes) in [(Features::default(), 32 << 10), (with(32), 48 << 10), (with(64), 48 << 10)] {
        translate(features, workgroup_bytes, |module, info| {
            !spv::write_vec(module, info, &spv::Options { lang_version: (1, 6), ..Default::default() }, None)
                .unwrap()
                .is_empty()
        });
    }
}

#[test]
fn every_kernel_translates_for_metal() {
    let cooperative = Some(Cooperative { side: 8, subgroup_size: 32, needs_scalars: true });
    for features in [Features { integer_dot: false, ..PLAIN }, Features { cooperative, ..PLAIN }] {
        translate(features, 32 << 10, |module, info| {
            let options = msl::Options { lang_version: (2, 4), ..Default::default() };
            msl::write_string(module, info, &options, &Default::default()).unwrap().1.entry_point_names[0].is_ok()
        });
    }
}

#[test]
fn every_kernel_translates_for_directx() {
    for (features, shader_model) in [(Features::default(), hlsl::ShaderModel::V5_1), (PLAIN, hlsl::ShaderModel::V6_6)] {
        translate(features, 32 << 10, |module, info| {
            let options =
                hlsl::Options { shader_model, immediates_target: Some(Default::default()), ..Default::default() };
            let written = hlsl::Writer::new(String::new(), &options, &Default::default()).write(module, info, None);
            written.unwrap().entry_point_names[0].is_ok()
        });
    }
}
