//! The bodies that work on each token alone: feed-forward networks, and mixtures of them.

use flowrig_quant::Activation;

/// A feed-forward network with `size` channels between its two linear layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FeedForwardSpec {
    pub size: usize,
    pub bias: bool,
    pub activation: Activation,
}

impl FeedForwardSpec {
    /// Returns the number of its weights, divided by the width of its input.
    pub fn weights_per_input(&self) -> usize {
        (self.activation.rows_per_output() + 1) * self.size
    }
}

/// A mixture of experts, each of which is a feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MixtureSpec {
    pub expert: FeedForwardSpec,
    pub routing: Routing,
    pub shared: Option<SharedExpert>,
    /// With this, the routed experts work on so many channels, which one linear layer leads to and another back from.
    pub latent_size: Option<usize>,
    /// Whether the shared expert and the routed ones each have a norm before and after them, and the router one too.
    pub has_own_norms: bool,
}

impl MixtureSpec {
    /// Describes a mixture that has only its routed experts.
    pub fn new(expert: FeedForwardSpec, routing: Routing) -> Self {
        Self { expert, routing, shared: None, latent_size: None, has_own_norms: false }
    }

    /// Returns the number of weights that one token meets, divided by the hidden size.
    pub fn weights_per_input(&self, hidden_size: usize) -> usize {
        let shared = self.shared.map_or(0, |shared| shared.network.weights_per_input());
        let routed = self.routing.chosen * self.expert.weights_per_input();
        shared + self.latent_size.map_or(routed, |size| routed.saturating_mul(size) / hidden_size + 2 * size)
    }
}

/// An expert that every token goes to. Several of them are one network with all their channels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedExpert {
    pub network: FeedForwardSpec,
    /// Whether its output is weighted by the sigmoid of one more score of the router.
    pub is_gated: bool,
}

/// A token goes to the `chosen` experts with the highest scores, whose outputs are weighted by a softmax of the scores,
/// or by their sigmoids.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    pub experts: usize,
    pub chosen: usize,
    /// Whether the weights of the chosen experts are divided by their sum.
    pub normalises: bool,
    /// Whether the router's linear layer has a bias.
    pub bias: bool,
    /// This multiplies all weights, after they have been normalised.
    pub scale: f32,
    /// Whether each expert's weight is also multiplied by a learned scale of its own.
    pub has_expert_scales: bool,
    pub sigmoid: Option<SigmoidScores>,
}

impl Routing {
    /// Describes the plainest routing: a softmax over the chosen experts.
    pub const fn softmax(experts: usize, chosen: usize) -> Self {
        Self { experts, chosen, normalises: true, bias: false, scale: 1.0, has_expert_scales: false, sigmoid: None }
    }
}

/// DeepSeek-V3's routing, in which an expert's weight is the sigmoid of its score.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SigmoidScores {
    /// Whether experts are ranked by their sigmoids plus a learned bias, which does not enter their weights.
    pub has_choice_bias: bool,
    /// The experts form this many equal runs. Each is ranked by the sum of its two best experts, and a token chooses
    /// only within the best `chosen_groups`.
    pub groups: usize,
    pub chosen_groups: usize,
    /// This is added to the sum that normalises the weights.
    pub epsilon: f32,
}

impl SigmoidScores {
    /// A warp of a GPU ranks the groups with a lane for each. Published models have at most eight.
    pub const MAX_GROUPS: usize = 32;
}
