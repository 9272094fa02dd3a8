//! The answer to `GET /metrics`.

use axum::http::header;
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;

const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn metrics_response(registry: &Registry) -> Response {
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], prometheus_text(registry)).into_response()
}

/// The encoder writes OpenMetrics, where a counter's family lacks the `_total` of its samples.
fn prometheus_text(registry: &Registry) -> String {
    let mut open = String::new();
    let _ = encode(&mut open, registry);
    let counters = open.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    let mut text = open.replace("# EOF\n", "");
    for (name, keyword) in counters.flat_map(|name| [(name, "HELP"), (name, "TYPE")]) {
        text = text.replace(&format!("# {keyword} {name} "), &format!("# {keyword} {name}_total "));
    }
    text
}

#[cfg(test)]
mod tests {
    use prometheus_client::metrics::counter::Counter;

    #[test]
    fn a_counter_is_typed_under_the_name_of_its_samples() {
        let mut registry = super::Registry::default();
        registry.register("starts", "Starts", Counter::<u64>::default());
        let expected = "# HELP starts_total Starts.\n# TYPE starts_total counter\nstarts_total 0\n";
        assert_eq!(super::prometheus_text(&registry), expected);
    }
}
