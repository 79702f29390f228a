//! Lists the kernels, and renders their WGSL from the Jinja templates in `shaders/`, each of which says what it does.
//!
//! Templates unroll the loops whose values must stay in registers, since not every driver's compiler would.

use flowrig_device::FIRST_ANSWER;
use flowrig_device::parameters::Format;
use flowrig_spec::SigmoidScores;
use minijinja::value::{Serde, merge_maps};
use minijinja::{Environment, UndefinedBehavior, Value, context};

use crate::features::{Features, Unit};
use crate::geometry::*;
use crate::tiles::Tile;

/// A template together with all the choices that it is rendered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    Select,
    Embed(Format),
    Encode { integers: bool, has_norm: bool, is_rotated: bool, is_reordered: bool },
    Product { format: Format, tile: Tile, is_routed: bool, is_ungated: bool },
    Normalise { is_in_place: bool },
    LayerNorm { is_in_place: bool },
    Map { is_in_place: bool },
    Pool,
    SumSquares,
    Pick { has_sigmoids: bool },
    Combine,
    Prepare(HeadShape),
    Fold(HeadShape),
    Merge(HeadShape),
    Gather(HeadShape),
    SelfAttend(HeadShape),
    IndexKeys(HeadShape),
    IndexScores(HeadShape),
    IndexChoose,
    ProjectHeads,
    Convolve,
    Delta { key_size: usize },
    Mamba { key_size: usize },
    GatedNorm,
    Gate,
    MixStreams,
    Inject,
    CompareStreams,
    Edit,
    Draw,
    Score,
    NameTokens,
    Peak(Unit),
}

/// Returns the bits of a float, so that it can be passed to a kernel among integers.
pub(crate) fn word(value: f32) -> usize {
    value.to_bits() as usize
}

macro_rules! templates {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../shaders/", $name, ".wgsl")))),*] };
}

#[rustfmt::skip]
const TEMPLATES: &[(&str, &str)] = templates!(
    "compare_streams", "inject", "mix_streams",
    "combine", "convolve", "delta", "draw", "edit", "embed", "encode", "fold", "gate", "gated_norm", "merge",
    "normalise", "peak", "pick", "prepare", "product", "score", "select", "stream", "parts/arrays", "parts/faults",
    "parts/float_tiles", "parts/heads", "parts/integer_tiles", "parts/products", "parts/quads", "parts/ranking",
    "parts/reduce", "parts/rotation", "parts/routes", "parts/scan", "parts/sigmoid", "parts/spans", "parts/weights",
    "mamba", "parts/recurrence", "sum_squares", "parts/squares",
    "gather", "index_choose", "index_keys", "index_scores", "project_heads", "parts/halves", "parts/splits",
    "layer_norm", "map", "pool", "self_attend", "parts/softmax", "name_tokens"
);

impl Kernel {
    /// Returns the name of its template, how many buffers it only reads, and how many after those it writes.
    fn signature(self) -> (&'static str, u32, u32) {
        match self {
            Self::Select => ("select", 2, 1),
            Self::Embed(_) => ("embed", 6, 1),
            Self::Encode { .. } => ("encode", 3, 2),
            Self::Product { tile, .. } => (if tile.streams { "stream" } else { "product" }, 7, 1),
            Self::Normalise { .. } => ("normalise", 4, 1),
            Self::LayerNorm { .. } => ("layer_norm", 3, 1),
            Self::Map { .. } => ("map", 3, 1),
            Self::Pool => ("pool", 2, 1),
            Self::SumSquares => ("sum_squares", 1, 1),
            Self::Pick { .. } => ("pick", 4, 3),
            Self::Combine => ("combine", 2, 2),
            Self::Prepare(_) => ("prepare", 6, 2),
            Self::Fold(_) => ("fold", 3, 1),
            Self::Merge(_) => ("merge", 3, 1),
            Self::Gather(_) => ("gather", 3, 1),
            Self::SelfAttend(_) => ("self_attend", 4, 1),
            Self::IndexKeys(_) => ("index_keys", 5, 1),
            Self::IndexScores(_) => ("index_scores", 4, 1),
            Self::IndexChoose => ("index_choose", 1, 2),
            Self::ProjectHeads => ("project_heads", 3, 1),
            Self::Convolve => ("convolve", 4, 2),
            Self::Delta { .. } => ("delta", 6, 2),
            Self::Mamba { .. } => ("mamba", 6, 2),
            Self::GatedNorm => ("gated_norm", 2, 1),
            Self::Gate => ("gate", 1, 1),
            Self::MixStreams => ("mix_streams", 2, 1),
            Self::Inject => ("inject", 2, 1),
            Self::CompareStreams => ("compare_streams", 2, 1),
            Self::Edit => ("edit", 3, 1),
            Self::Draw => ("draw", 2, 1),
            Self::Score => ("score", 2, 2),
            Self::NameTokens => ("name_tokens", 1, 1),
            Self::Peak(_) => ("peak", 1, 1),
        }
    }

    pub fn bindings(self) -> (u32, u32) {
        let (_, reads, writes) = self.signature();
        (reads, writes)
    }

    /// Returns the kind of hardware that does the kernel's arithmetic.
    pub fn unit(self, features: Features) -> Unit {
        match self {
            Self::Product { format, .. } => features.unit(format.is_quantized()),
            Self::Fold(_) | Self::SelfAttend(_) | Self::IndexScores(_) => features.unit(false),
            Self::Peak(unit) => unit,
            _ => Unit::Floats,
        }
    }

    /// Returns the name under which `flowrig bench` lists it.
    pub fn name(self) -> String {
        let name = self.signature().0;
        match self {
            Self::Product { format, tile, is_routed, .. } => {
                format!("{name} {}x{} {format}{}", tile.rows, tile.columns, if is_routed { " experts" } else { "" })
            }
            Self::Prepare(_) | Self::Fold(_) | Self::Merge(_) | Self::Gather(_) => format!("attention {name}"),
            _ => name.into(),
        }
    }

    fn variables(self, unit: Unit) -> Value {
        let weights = |format: Format| {
            let level_words =
                format.levels.as_chunks().0.iter().map(|quad| u32::from_le_bytes(quad.map(i8::cast_unsigned)));
            context! {
                format => Serde(format),
                fetch_quads => 2 * VECTOR_BYTES / format.bits,
                has_table => format.has_table(),
                level_words => Vec::from_iter(level_words),
            }
        };
        let routes = context! { first_task => FIRST_TASK, first_list => FIRST_LIST, max_experts => MAX_EXPERTS };
        match self {
            Self::Embed(format) => weights(format),
            Self::Encode { integers, has_norm, is_rotated, is_reordered } => {
                context! { integers, has_norm, is_rotated, is_reordered }
            }
            Self::Product { format, tile, is_routed, is_ungated } => {
                let own = context! { tile => Serde(tile), is_routed, is_ungated, integers => unit == Unit::Integers };
                merge_maps([own, weights(format), routes])
            }
            Self::Normalise { is_in_place } | Self::LayerNorm { is_in_place } | Self::Map { is_in_place } => {
                context! { is_in_place }
            }
            Self::Pool => context! { columns => POOL_COLUMNS },
            Self::SumSquares => context! { is_in_place => false },
            Self::Pick { has_sigmoids } => {
                merge_maps([context! { has_sigmoids, max_groups => SigmoidScores::MAX_GROUPS }, routes])
            }
            Self::Combine => routes,
            Self::Prepare(shape)
            | Self::Fold(shape)
            | Self::Merge(shape)
            | Self::Gather(shape)
            | Self::SelfAttend(shape)
            | Self::IndexKeys(shape)
            | Self::IndexScores(shape) => context! {
                shape => Serde(shape),
                key_quads => head_quads(shape.key_size),
                value_quads => head_quads(shape.value_size),
                query_quads => shape.query_quads(),
                output_stride => padded(shape.heads * shape.value_size),
                slab => SLAB,
                stripe => STRIPE,
                splits => SPLITS,
                task_queries => TASK_QUERIES,
                tile_positions => TILE_POSITIONS,
                index_tile => shape.index_tile(),
                head_threads => HEAD_THREADS,
                head_lanes => HEAD_LANES,
            },
            Self::IndexChoose => context! {},
            Self::ProjectHeads => context! { rows => HEAD_TILE_ROWS, columns => HEAD_TILE_COLUMNS },
            Self::Peak(unit) => context! { unit => Serde(unit), threads => PEAK_THREADS, chains => PEAK_CHAINS },
            Self::Delta { key_size } | Self::Mamba { key_size } => {
                context! { key_size, run => key_size.div_ceil(SCAN_LANES), columns => SCAN_COLUMNS, lanes => SCAN_LANES }
            }
            Self::GatedNorm => context! { head_threads => HEAD_THREADS, head_lanes => HEAD_LANES },
            Self::Select | Self::Convolve | Self::Gate => context! {},
            Self::Edit | Self::Draw | Self::Score | Self::NameTokens => context! {},
            Self::MixStreams | Self::Inject | Self::CompareStreams => context! {},
        }
    }

    pub fn source(self, features: Features) -> String {
        let unit = self.unit(features);
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.add_global("features", Serde(features));
        environment.add_global("first_answer", FIRST_ANSWER);
        environment.add_global("answer_slots", ANSWER_SLOTS.total());
        environment.add_global("cooperative", Serde(features.cooperative.filter(|_| unit == Unit::Matrices)));
        (TEMPLATES.iter().try_for_each(|&(name, source)| environment.add_template(name, source)))
            .and_then(|()| environment.get_template(self.signature().0)?.render(self.variables(unit)))
            .unwrap_or_else(|error| panic!("the template of {self:?} is not valid: {error:#}"))
    }
}

#[cfg(test)]
mod tests;
