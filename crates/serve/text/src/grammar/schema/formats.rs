//! The values of a JSON schema's `format` that are enforced, as patterns. Any other is ignored, as validators do.

const HEX: &str = "[0-9a-fA-F]";
const LEAP_YEAR: &str = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)";
const YEAR: &str = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])";
const DAY: &str = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
/// A leap second is left out, since it is valid only on certain days.
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";

/// Returns a pattern that matches only strings of the format.
pub(super) fn pattern(format: &str) -> Option<String> {
    let date = format!("({YEAR}-{DAY}|{LEAP_YEAR}-02-29)");
    let uuid = |version: &str, variant: &str| {
        format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
    };
    let pattern = match format {
        "date" => date,
        "time" => TIME.into(),
        "date-time" => format!("{date}T{TIME}"),
        "duration" => duration(),
        "email" | "idn-email" => {
            let atom = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
            format!(r"{atom}(\.{atom})*@{LABEL}(\.{LABEL})+")
        }
        "hostname" => format!(r"(?=.{{1,253}}$){LABEL}(\.{LABEL})*"),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "uuid" => uuid(HEX, HEX),
        // pydantic names the version.
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => uuid(&format[4..], "[89abAB]"),
        "uri" => uri("", false),
        "uri-reference" => uri("", true),
        "iri" => uri("\u{a0}-\u{d7ff}", false),
        "iri-reference" => uri("\u{a0}-\u{d7ff}", true),
        "json-pointer" => "(/([^/~]|~[01])*)*".into(),
        _ => return None,
    };
    Some(format!("^({pattern})$"))
}

/// Returns the pattern for a duration as in RFC 3339, appendix A.
fn duration() -> String {
    let time = "T(#H(#M(#S)?)?|#M(#S)?|#S)";
    format!("P((#Y(#M(#D)?)?|#M(#D)?|#D)({time})?|{time}|#W)").replace('#', r"\d{1,9}")
}

fn ipv4() -> String {
    format!(r"{OCTET}(\.{OCTET}){{3}}")
}

/// Returns the pattern for eight groups, or fewer around one `::`. An IPv4 address may stand for the last two.
fn ipv6() -> String {
    let (group, ipv4) = (format!("{HEX}{{1,4}}"), ipv4());
    let mut options = vec![format!("({group}:){{6}}({group}:{group}|{ipv4})")];
    for before in 0..8usize {
        let head = before.checked_sub(1).map_or(String::new(), |more| format!("{group}(:{group}){{{more}}}"));
        let groups = 6usize.checked_sub(before).map(|more| format!("({group}:){{0,{more}}}{group}"));
        let mixed = 5usize.checked_sub(before).map(|more| format!("({group}:){{0,{more}}}{ipv4}"));
        options.push(format!("{head}::({})?", Vec::from_iter(groups.into_iter().chain(mixed)).join("|")));
    }
    options.join("|")
}

/// Returns the pattern for a URI as in RFC 3986. `letters` are the further characters that an IRI may have.
fn uri(letters: &str, may_be_relative: bool) -> String {
    let any_of = |more: &str| format!("([a-zA-Z0-9._~!$&'()*+,;={letters}{more}-]|%{HEX}{{2}})");
    let (in_path, in_query) = (any_of(":@"), any_of(":@/?"));
    let authority = format!(r"({}*@)?(\[({})\]|{}*)(:\d{{0,5}})?", any_of(":"), ipv6(), any_of(""));
    let segments = format!("(/{in_path}*)*");
    let path = |first: &str| format!("(//{authority}{segments}|/({in_path}+{segments})?|{first}+{segments})?");
    let absolute = format!("[a-zA-Z][a-zA-Z0-9+.-]*:{}", path(&in_path));
    let start = if may_be_relative { format!("{absolute}|{}", path(&any_of("@"))) } else { absolute };
    format!(r"({start})(\?{in_query}*)?(#{in_query}*)?")
}
