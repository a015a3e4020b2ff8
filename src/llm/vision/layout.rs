//! How an image is cut into the views that the tower sees one at a time.

use super::picture::Picture;
use super::resample::Filter;

/// It follows from the image's size alone, so a prompt is known before any pixel is decoded.
pub(super) struct Layout {
    pub filter: Filter,
    /// The sizes that the image is brought to in turn, before the views are taken.
    pub steps: Vec<[usize; 2]>,
    pub views: Vec<View>,
    /// The text after the last view.
    pub closing: &'static str,
}

pub(super) struct View {
    /// The text before its tokens.
    pub opening: String,
    /// The top and the left of a tile. Any other view is the whole image, resized.
    pub corner: Option<[usize; 2]>,
    pub size: [usize; 2],
}

impl Layout {
    /// One view of the whole image, between two texts.
    pub fn whole(size: [usize; 2], filter: Filter, [opening, closing]: [&'static str; 2]) -> Self {
        let view = View { opening: opening.into(), corner: None, size };
        Self { filter, steps: Vec::new(), views: vec![view], closing }
    }

    pub fn cut(&self, picture: Picture) -> impl Iterator<Item = Picture> {
        let picture = self.steps.iter().fold(picture, |it, &size| it.resized(size, self.filter));
        self.views.iter().map(move |view| match view.corner {
            Some(corner) => picture.cropped(corner, view.size),
            None => picture.resized(view.size, self.filter),
        })
    }
}

/// The size in pixels of so many rows and columns of tokens. An image too narrow for a token gets
/// one across, and loses length so as to have at most `most`.
pub(super) fn size_within(tokens: [f64; 2], most: usize, token_side: usize) -> [usize; 2] {
    let [rows, columns] = tokens.map(|count| (count as usize).max(1));
    let shorter = rows.min(columns).min(most.isqrt());
    let longer = rows.max(columns).min(most / shorter);
    if rows <= columns { [shorter, longer] } else { [longer, shorter] }.map(|n| n * token_side)
}
