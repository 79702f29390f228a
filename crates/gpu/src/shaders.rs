//! The kernels, as WGSL templates. Templates unroll what must stay in registers, whatever the driver's compiler does.

use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior, context};
use serde::Serialize;

use crate::attention::{Heads, SLAB, SPLITS, STRIPE};
use crate::matrix::padded;
use crate::tiles::Tile;

/// Square matrices of f16 that a subgroup multiplies at once, into f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Cooperative {
    pub side: usize,
    pub subgroup_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    Select,
    Embed { int8: bool },
    Encode { int8: bool, norm: bool },
    Product { int8: bool, tile: Tile },
    Store(Heads),
    Fold(Heads),
    Merge(Heads),
    Draw,
}

macro_rules! templates {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("shaders/", $name, ".wgsl")))),*] };
}

impl Kernel {
    /// How many buffers it reads, and how many after those it writes.
    pub fn bindings(self) -> (u32, u32) {
        match self {
            Self::Select | Self::Merge(_) | Self::Draw => (2, 1),
            Self::Encode { .. } => (2, 2),
            Self::Embed { .. } | Self::Store(_) => (3, 1),
            Self::Product { .. } | Self::Fold(_) => (4, 1),
        }
    }

    pub fn source(self, cooperative: Option<Cooperative>) -> String {
        let cooperative = minijinja::Value::from(Serde(cooperative));
        let attention = |shape: Heads| {
            context! {
                cooperative => cooperative.clone(),
                shape => Serde(shape),
                head_quads => shape.head_quads(),
                qkv_stride => padded((shape.heads + 2 * shape.kv_heads) * shape.head_size),
                output_stride => padded(shape.heads * shape.head_size),
                slab => SLAB,
                stripe => STRIPE,
                splits => SPLITS,
            }
        };
        let (name, variables) = match self {
            Self::Select => ("select", context! {}),
            Self::Embed { int8 } => ("embed", context! { int8, cooperative => () }),
            Self::Encode { int8, norm } => ("encode", context! { int8, norm }),
            Self::Product { int8, tile } => ("product", context! { int8, cooperative, tile => Serde(tile) }),
            Self::Store(shape) => ("store", attention(shape)),
            Self::Fold(shape) => ("fold", attention(shape)),
            Self::Merge(shape) => ("merge", attention(shape)),
            Self::Draw => ("draw", context! {}),
        };
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        let all = templates!(
            "draw", "embed", "encode", "fold", "heads", "merge", "product", "quads", "rope", "rotation", "select",
            "store"
        );
        (all.into_iter().try_for_each(|(name, source)| environment.add_template(name, source)))
            .and_then(|()| environment.get_template(name)?.render(variables))
            .expect("the templates are valid")
    }
}

#[cfg(test)]
mod tests {
    use naga::back::{hlsl, msl, spv};
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    use super::*;

    fn kernels(cooperative: Option<Cooperative>) -> Vec<Kernel> {
        let shape = Heads { heads: 6, kv_heads: 2, head_size: 40 };
        let mut kernels =
            vec![Kernel::Select, Kernel::Draw, Kernel::Store(shape), Kernel::Fold(shape), Kernel::Merge(shape)];
        for int8 in [false, true] {
            kernels.extend([
                Kernel::Embed { int8 },
                Kernel::Encode { int8, norm: false },
                Kernel::Encode { int8, norm: true },
            ]);
            kernels.extend(Tile::all(cooperative).into_iter().map(|tile| Kernel::Product { int8, tile }));
        }
        kernels
    }

    /// Cooperative matrices are used only through Vulkan.
    #[test]
    fn every_kernel_translates_for_vulkan_metal_and_directx() {
        for cooperative in [None, Some(Cooperative { side: 16, subgroup_size: 32 })] {
            for kernel in kernels(cooperative) {
                let source = kernel.source(cooperative);
                let module = naga::front::wgsl::parse_str(&source)
                    .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
                let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
                let info = info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
                spv::write_vec(&module, &info, &spv::Options { lang_version: (1, 5), ..Default::default() }, None)
                    .unwrap();
                if cooperative.is_none() {
                    let options = msl::Options { lang_version: (2, 4), ..Default::default() };
                    let (_, metal) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
                    let options = hlsl::Options { immediates_target: Some(Default::default()), ..Default::default() };
                    let directx = hlsl::Writer::new(String::new(), &options, &Default::default())
                        .write(&module, &info, None)
                        .unwrap();
                    assert!(metal.entry_point_names[0].is_ok() && directx.entry_point_names[0].is_ok(), "{kernel:?}");
                }
            }
        }
    }
}
