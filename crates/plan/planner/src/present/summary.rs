//! Words the answers that a reader wants first: what to rent, for which traffic, and how safe that is.

use serde_json::{Value, json};

use super::{Answer, dollars, figure, percent};
use crate::{Deployment, Group, Pool};

pub(super) fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Counts all the devices of a deployment, as in "8 H100 GPUs".
pub(super) fn rental(deployment: &Deployment) -> String {
    let counts = deployment.devices().into_iter().map(|(device, count)| {
        plural(count, &format!("{} {}", device.name, if device.is_cpu() { "host" } else { "GPU" }))
    });
    Vec::from_iter(counts).join(" and ")
}

/// Says what the devices are used as, as in "2 replicas of H100 tp4 bf16".
pub(super) fn replicas(deployment: &Deployment) -> String {
    let group = |(role, group): (Option<&str>, &Group)| {
        let role = role.map(|role| format!(" for {role}")).unwrap_or_default();
        format!("{} of {}{role}", plural(group.count, "replica"), group.replica.setup)
    };
    Vec::from_iter(deployment.pools.iter().flat_map(Pool::roles).map(group)).join(" and ")
}

fn priced_rental(deployment: &Deployment) -> String {
    format!("{} for {} an hour", rental(deployment), dollars(deployment.usd_per_hour().unwrap_or_default()))
}

impl Answer<'_> {
    pub(super) fn headline(&self) -> String {
        let best = self.plan.ranking.first();
        best.map_or("Nothing meets the target".into(), |best| format!("Rent {}", priced_rental(&best.deployment)))
    }

    /// Returns the lines under the headline, each with its label.
    pub(super) fn summary(&self) -> Vec<(&'static str, String)> {
        let lines = [
            ("Run as", self.plan.ranking.first().map(|best| replicas(&best.deployment))),
            ("Traffic", Some(self.describe_traffic())),
            ("Target", Some(self.describe_target())),
            ("Risk", self.describe_risk()),
            ("Choice", self.describe_preference().or_else(|| self.describe_saving())),
        ];
        lines.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
    }

    fn describe_traffic(&self) -> String {
        let traffic = &self.plan.traffic;
        let requests = plural(traffic.requests, "request");
        let arrivals = match traffic.rate {
            None => format!("{requests} at once"),
            Some(rate) if traffic.is_steady => format!("{} requests a second, at random times", figure(rate)),
            Some(rate) => format!("{requests} in {} s, or {} a second", figure(traffic.seconds), figure(rate)),
        };
        let peak = traffic.busiest_minute_rate.map(|rate| format!(" ({} in the busiest minute)", figure(rate)));
        format!(
            "{arrivals}{}, with a mean of {:.0} tokens in a prompt and {:.0} in a reply",
            peak.unwrap_or_default(),
            traffic.mean_input,
            traffic.mean_output
        )
    }

    fn describe_risk(&self) -> Option<String> {
        let risk = self.plan.risk.as_ref()?;
        let verdict = match risk.misses_at_median {
            true => "The expected error could miss the target",
            false => "The target holds with the expected error",
        };
        let advice = match &risk.cover {
            Some(cover) => format!("To cover it, rent {}, as {}.", priced_rental(cover), replicas(cover)),
            None if risk.misses_at_median => {
                "More replicas do not cover it within the supply and twice the cost, so measure first.".into()
            }
            None if risk.misses_at_p90 => "The error of one case in ten could miss it.".into(),
            None => "It also holds with the error of one case in ten.".into(),
        };
        Some(format!(
            "{verdict}: with it, the {} is {} ms to the first token and {} ms for each further one. {advice}",
            self.percentile(),
            figure(1e3 * risk.ttft),
            figure(1e3 * risk.tpot)
        ))
    }

    fn describe_preference(&self) -> Option<String> {
        let cheaper = self.plan.passed_over()?;
        let saving = 1.0 - cheaper.deployment.usd_per_hour()? / self.plan.ranking[0].deployment.usd_per_hour()?;
        let advice = cheaper.deployment.sole_device().map(|device| format!(" --gpu {} plans for it.", device.name));
        Some(format!(
            "A measured device is preferred. Renting {} would save {:.1}%, but that rests on an unmeasured device, \
             with an expected error of {}.{}",
            priced_rental(&cheaper.deployment),
            100.0 * saving,
            percent(cheaper.confidence.errors.tpot[0]),
            advice.unwrap_or_default()
        ))
    }

    fn describe_saving(&self) -> Option<String> {
        let best = self.plan.ranking.first()?;
        Some(match self.plan.best_single_type().zip(self.plan.saving()) {
            Some((single, saving)) if best.deployment.sole_device().is_none() => {
                let single = rental(&single.deployment);
                format!("This mix saves {:.1}% over the best single type, {single}.", 100.0 * saving)
            }
            Some(_) => "This is the cheapest that was found, and no mix of types saves anything over it.".into(),
            None => "No single type meets the target by itself.".into(),
        })
    }

    pub(super) fn risk_json(&self) -> Option<Value> {
        let risk = self.plan.risk.as_ref()?;
        let cover = risk.cover.as_ref().map(|cover| {
            json!({
                "deployment": cover.to_string(), "device_counts": cover.device_counts(),
                "usd_per_hour": cover.rounded_usd_per_hour(),
            })
        });
        Some(json!({
            "misses_with_median_error": risk.misses_at_median, "misses_with_p90_error": risk.misses_at_p90,
            "ttft_ms": 1e3 * risk.ttft, "tpot_ms": 1e3 * risk.tpot, "cover": cover,
        }))
    }
}
