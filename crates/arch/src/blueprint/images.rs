//! What a model's own processor does with an image: how it is resized and tiled, and how it stands in a prompt.

/// A pixel's value becomes `(value / 255 - mean) / std`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ImageProcessing {
    pub sizing: Sizing,
    pub resample: Resample,
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

/// The sizes that an image is given. Unless it is a square, a side is a whole number of tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sizing {
    /// A square of this side, whatever the image's shape.
    Square(usize),
    /// The image's own size, scaled if need be to have from `min` to `max` pixels.
    Pixels { min: usize, max: usize },
    /// The image's own size, scaled down if a side is longer than this.
    LongestEdge(usize),
    /// The largest size of the image's shape with at most this many tokens.
    Tokens(usize),
    /// Scaled to the longest edge, stretched to whole tiles and cut into them, and then the whole image as one tile.
    Split { longest_edge: usize, tile: usize, splits: bool },
    /// Scaled to have a number of tokens within `tokens`. An image of over `tolerance` times the most is instead stretched
    /// to the grid with a number of tiles within `tiles` that is nearest its shape, and may follow those as a thumbnail.
    Grid { tokens: [usize; 2], tolerance: f32, tile: usize, tiles: [usize; 2], thumbnail: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resample {
    Lanczos,
    Bilinear,
    Bicubic,
}

/// The text of an image in a prompt: `open`, any tiles, the whole image, and `close`.
#[derive(Debug)]
#[non_exhaustive]
pub struct ImageMarkup {
    /// The token that a chat template writes for an image, and which that text replaces.
    pub placeholder: &'static str,
    /// What a chat template writes before and after it.
    pub around_placeholder: [&'static str; 2],
    /// The token in the place of each embedding: the first of these that the vocabulary has.
    pub fillers: &'static [&'static str],
    pub open: &'static str,
    /// Comes before each tile. `{row}` and `{column}` count from 1.
    pub before_tile: &'static str,
    pub after_row_of_tiles: &'static str,
    /// Comes before the whole image, if tiles do.
    pub after_tiles: &'static str,
    pub before_whole: &'static str,
    /// Comes between the rows of tokens of the whole image.
    pub line_break: &'static str,
    pub close: &'static str,
}

impl ImageMarkup {
    pub(crate) const PLAIN: Self = Self {
        placeholder: "<image>",
        around_placeholder: [""; 2],
        fillers: &["<image>"],
        open: "",
        before_tile: "",
        after_row_of_tiles: "",
        after_tiles: "",
        before_whole: "",
        line_break: "",
        close: "",
    };
}
