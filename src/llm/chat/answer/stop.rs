//! Finding stop strings in text that arrives in pieces.

use super::text::Text;

/// Holds back whatever might turn out to be the start of a stop string.
#[derive(Clone, Debug)]
pub(super) struct StopFilter {
    stops: Vec<String>,
    held: Text,
    is_stopped: bool,
}

impl StopFilter {
    pub fn new(stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Self { stops, held: Text::default(), is_stopped: false }
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// The text that is now known to come before any stop string.
    pub fn push(&mut self, piece: Text, is_last: bool) -> Text {
        if self.is_stopped {
            return Text::default();
        }
        self.held.append(piece);
        let text = self.held.as_str();
        // The stop string `end` should not be found in `<|end|>`.
        let starts = text.char_indices().map(|(at, _)| at);
        let mut starts = starts.filter(|&at| !self.held.is_inside_control_token(at));
        // The one that is complete first wins, as it would if the text came a character at a time.
        let found = starts.clone().flat_map(|at| {
            let stops = self.stops.iter().filter(move |&stop| text[at..].starts_with(stop));
            stops.map(move |stop| (at + stop.len(), at))
        });
        let found = found.min().map(|(_, start)| start);
        let may_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[at..]));
        let len =
            found.or_else(|| starts.find(may_stop).filter(|_| !is_last)).unwrap_or(text.len());
        self.is_stopped = found.is_some();
        self.held.take(len)
    }
}

#[cfg(test)]
mod tests {
    use super::super::text::Origin;
    use super::*;

    #[test]
    fn a_stop_string_may_span_pieces_and_a_false_start_is_released() {
        let mut filter = StopFilter::new(&["ééx".into(), "END".into(), String::new()]);
        let mut push = |piece| {
            let passed = filter.push(Text::new(piece, Origin::Ordinary), false);
            (passed.as_str().to_owned(), filter.is_stopped())
        };
        assert_eq!(push("a E"), ("a ".into(), false));
        assert_eq!(push("Né"), ("EN".into(), false));
        assert_eq!(push("éé"), ("é".into(), false));
        assert_eq!(push("x END"), (String::new(), true));
        assert_eq!(push("more"), (String::new(), true));
    }
}
