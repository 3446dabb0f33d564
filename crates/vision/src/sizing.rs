//! The sizes that each kind of processor gives an image. Rounding is done where, and as, transformers does it.

use packwise_arch::blueprint::Sizing;

use crate::Size;

/// Idefics3's processor never scales an image past this.
const MAX_SPLIT_EDGE: usize = 4096;

/// What is made of an image.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Plan {
    /// The sizes that it is given first, one after the other.
    pub steps: Vec<Size>,
    /// The result is stretched to this many columns and rows of square tiles of this side.
    pub grid: Option<(Size, usize)>,
    /// The size of the whole image, which follows any tiles.
    pub whole: Option<Size>,
}

/// `unit` is the side of a token, in pixels.
pub(crate) fn plan(sizing: Sizing, size: Size, unit: usize) -> Plan {
    let whole = |size| Plan { whole: Some(size), ..Plan::default() };
    match sizing {
        Sizing::Square(side) => whole([side; 2]),
        Sizing::Pixels { min, max } => whole(within_pixels(size, unit, [min, max], 0)),
        Sizing::LongestEdge(edge) => {
            let ratio = (size[0].max(size[1]) as f64 / edge as f64).max(1.0);
            whole(size.map(|side| ((side as f64 / ratio) as usize).max(1).next_multiple_of(unit)))
        }
        Sizing::Tokens(tokens) => whole(filling_tokens(size, unit, tokens)),
        Sizing::Split { longest_edge, tile, splits } => split(size, longest_edge, tile, splits),
        Sizing::Grid { tokens, tolerance, tile, tiles, thumbnail } => {
            let pixels = tokens.map(|tokens| tokens * unit * unit);
            let small = within_pixels(size, unit, pixels, unit);
            let is_large =
                area(size.map(|side| nearest_multiple(side, unit))) as f64 > pixels[1] as f64 * f64::from(tolerance);
            if !is_large || tiles == [1, 1] {
                return whole(small);
            }
            match nearest_grid(size, tile, tiles) {
                [1, 1] => whole([tile; 2]),
                grid => Plan { steps: Vec::new(), grid: Some((grid, tile)), whole: thumbnail.then_some(small) },
            }
        }
    }
}

/// A sizing that gives images fewer tokens, on the way to `max_tokens`, if there is one.
pub(crate) fn smaller(sizing: Sizing, unit: usize, max_tokens: usize) -> Option<Sizing> {
    let fewer = |tokens: usize| (tokens > 1).then(|| max_tokens.min(tokens - 1));
    match sizing {
        Sizing::Square(_) => None,
        Sizing::Pixels { min, max } => {
            let max = fewer(max / (unit * unit))? * unit * unit;
            Some(Sizing::Pixels { min: min.min(max), max })
        }
        Sizing::LongestEdge(edge) => (edge > unit).then(|| Sizing::LongestEdge((edge - 1) / unit * unit)),
        Sizing::Tokens(tokens) => fewer(tokens).map(Sizing::Tokens),
        Sizing::Split { longest_edge, tile, splits } => (longest_edge > tile).then(|| Sizing::Split {
            longest_edge: (longest_edge - 1) / tile * tile,
            tile,
            splits,
        }),
        Sizing::Grid { tokens, tolerance, tile, tiles: [fewest, most], thumbnail } => {
            let (tokens, tiles) = match most {
                1 => (fewer(tokens[1]).map(|most| [tokens[0].min(most), most])?, [1, 1]),
                _ => (tokens, [fewest.min(most - 1), most - 1]),
            };
            Some(Sizing::Grid { tokens, tolerance, tile, tiles, thumbnail })
        }
    }
}

fn area([width, height]: Size) -> usize {
    width * height
}

fn nearest_multiple(side: usize, unit: usize) -> usize {
    (side as f64 / unit as f64).round_ties_even() as usize * unit
}

/// `least` is the shortest that rounding may make a side.
fn within_pixels(size: Size, unit: usize, [min, max]: [usize; 2], least: usize) -> Size {
    let rounded = size.map(|side| nearest_multiple(side, unit).max(least));
    if area(rounded) > max {
        let factor = (area(size) as f64 / max as f64).sqrt();
        size.map(|side| ((side as f64 / factor / unit as f64) as usize).max(1) * unit)
    } else if area(rounded) < min {
        let factor = (min as f64 / area(size) as f64).sqrt();
        size.map(|side| (side as f64 * factor / unit as f64).ceil() as usize * unit)
    } else {
        rounded
    }
}

fn filling_tokens(size: Size, unit: usize, tokens: usize) -> Size {
    let factor = ((tokens * unit * unit) as f64 / area(size) as f64).sqrt();
    let counts = match size.map(|side| (factor * side as f64 / unit as f64) as usize) {
        [0, 0] => [1, 1],
        [_, 0] => [tokens.min(size[0] / size[1]), 1],
        [0, _] => [1, tokens.min(size[1] / size[0])],
        counts => counts,
    };
    counts.map(|count| count * unit)
}

fn split(size: Size, longest_edge: usize, tile: usize, splits: bool) -> Plan {
    let mut scaled = with_longest_side(size, longest_edge, 2);
    if longest_edge > MAX_SPLIT_EDGE {
        scaled = with_longest_side(scaled, MAX_SPLIT_EDGE, 1);
    }
    let mut plan = Plan { steps: vec![scaled], grid: None, whole: Some([tile; 2]) };
    if splits {
        let stretched = with_longest_side(scaled, scaled[0].max(scaled[1]).next_multiple_of(tile), tile);
        let grid = stretched.map(|side| side.div_ceil(tile));
        plan.steps.push(grid.map(|count| count * tile));
        plan.grid = (grid != [1, 1]).then_some((grid, tile));
    }
    plan
}

/// The other side is cut to a whole number, and then rounded up to a multiple of `unit`.
fn with_longest_side([width, height]: Size, longest: usize, unit: usize) -> Size {
    let (ratio, round) = (width as f64 / height as f64, |side: f64| (side as usize).next_multiple_of(unit).max(1));
    if width >= height { [longest, round(longest as f64 / ratio)] } else { [round(longest as f64 * ratio), longest] }
}

/// Of grids with the same shape, a larger one is taken if the image has over half its pixels.
fn nearest_grid(size: Size, tile: usize, [fewest, most]: [usize; 2]) -> Size {
    let (mut best, mut least_difference) = ([1, 1], f64::INFINITY);
    for count in fewest..=most {
        for columns in (1..=count).filter(|columns| count % columns == 0) {
            let grid = [columns, count / columns];
            let difference = (size[0] as f64 / size[1] as f64 - grid[0] as f64 / grid[1] as f64).abs();
            let is_filled = 2 * area(size) > count * tile * tile;
            if difference < least_difference || (difference == least_difference && is_filled) {
                (best, least_difference) = (grid, difference);
            }
        }
    }
    best
}
