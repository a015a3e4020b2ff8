//! Multi-token prediction: a layer after the model's last, which drafts the token after the next.
//!
//! An architecture's own function builds it. There, that layer is the only one, its input also
//! holds the model's hidden vector of the token before, and it may have ends of its own.
//! With hyper-connections, the hidden vector is all residual streams, before they are blended.

use super::scope::{Builder, Scope};
use crate::llm::step::{Mtp, Output, port};
use crate::{DType, Result, Tensor};

/// The model's tensors that an MTP layer may have its own of.
const OWN_ENDS: [(&str, &str); 6] = [
    ("token_embd.weight", "embed_tokens"),
    ("output_hc_norm.weight", "hc_head_norm"),
    ("output_hc_down.weight", "hc_head_down"),
    ("output_hc_up.weight", "hc_head_up"),
    ("output_norm.weight", "shared_head_norm"),
    ("output.weight", "shared_head_head"),
];

impl<'g> Scope<'g> {
    /// Whether the MTP layer is being built. It always has full attention.
    pub fn is_mtp(self) -> bool {
        self.builder.step.mtp == Mtp::Drafts
    }

    /// The MTP layer's tensor in place of this one of the model's, if it has one.
    pub(super) fn mtp_end(self, name: &str) -> Option<String> {
        let (_, own) = OWN_ENDS.iter().find(|(usual, _)| self.is_mtp() && *usual == name)?;
        let own = format!("blk.{}.nextn.{own}.weight", self.sizes().layers);
        self.builder.file.info(&own).is_ok().then_some(own)
    }

    /// `embeddings` are `(T, width)`, or `(T, streams, width)`.
    pub(super) fn mtp_input(self, embeddings: Tensor<'g>) -> Result<Tensor<'g>> {
        let Some(layer) = self.layers().next().filter(|_| self.is_mtp()) else {
            return Ok(embeddings);
        };
        let (graph, width) = (self.builder.graph, self.sizes().width);
        let previous = graph.input(port::PREVIOUS, DType::F32, embeddings.shape());
        let has_streams = previous.shape().len() == 3;
        let previous = match has_streams && layer.info("nextn.hnorm.weight")?.shape[..] != [width] {
            true => layer.stream_norm("nextn.hnorm", previous)?,
            false => layer.rms_norm("nextn.hnorm", previous)?,
        };
        let parts = [layer.rms_norm("nextn.enorm", embeddings)?, previous];
        layer.linear("nextn.eh_proj", graph.concat(&parts, -1), width)
    }

    /// Gives the last hidden vectors to the host, and returns those whose logits are wanted.
    /// [`logits`](Self::logits) does so for an architecture that has not done it earlier.
    pub fn mtp_output(self, x: Tensor<'g>) -> Tensor<'g> {
        let Builder { graph, step, findings, .. } = self.builder;
        if step.output == Output::Hidden || findings.borrow().hidden_len > 0 {
            return x;
        }
        findings.borrow_mut().hidden_len = x.shape().iter().skip(1).product();
        if step.mtp != Mtp::Unused {
            graph.output(port::HIDDEN, x);
        }
        let rows = self.builder.picked_rows().filter(|_| step.mtp == Mtp::Feeds);
        rows.map_or(x, |rows| x.get_rows(rows))
    }
}
