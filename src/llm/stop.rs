//! Finding stop strings in text that arrives in pieces.

/// Holds back whatever might turn out to be the start of a stop string.
#[derive(Debug)]
pub(super) struct StopFilter {
    stops: Vec<String>,
    held: String,
}

impl StopFilter {
    pub fn new(stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Self { stops, held: String::new() }
    }

    /// The text that can be shown now, and whether a stop string follows it.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        self.held += piece;
        if let Some(start) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(start);
            return (self.flush(), true);
        }
        let may_stop =
            |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let doubtful = self.held.char_indices().map(|(at, _)| at).find(may_stop);
        (self.held.drain(..doubtful.unwrap_or(self.held.len())).collect(), false)
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_string_may_span_pieces_and_a_false_start_is_released() {
        let mut filter = StopFilter::new(&["ééx".into(), "END".into(), String::new()]);
        assert_eq!(filter.push("a E"), ("a ".into(), false));
        assert_eq!(filter.push("Né"), ("EN".into(), false));
        assert_eq!(filter.push("éé"), ("é".into(), false));
        assert_eq!(filter.push("x END"), (String::new(), true));
        assert_eq!(filter.flush(), "");
    }
}
