//! Hadamard-folded weights, as the `prism.hadamard.*` keys describe them.
//!
//! For a matrix `W`, the file holds `W · D · H`, where `D` is a diagonal of signs and `H` is the Hadamard transform of
//! each block of columns. Both are their own inverses, so the stored matrix multiplies `H · D · x`.

use std::collections::HashMap;
use std::sync::Arc;

use packwise_gguf::{FromValue, Gguf, Metadata};
use serde::{Serialize, Serializer};

use crate::blueprint::{Body, Layer, TensorId};
use crate::describer::Setting;
use crate::{Description, Error, Order, Result, Role, hadamard};

const PREFIX: &str = "prism.hadamard.";
const KEYS: &[&str] = &[
    "version",
    "tied_output",
    "block_size",
    "transform",
    "axis",
    "sign_mode",
    "sign_widths",
    "sign_values",
    "weight_names",
    "inverse_weight_names",
    "gdn_v_grouped",
];
const MAX_BLOCK_SIZE: usize = 1 << 16;

/// The change of basis that is folded into a matrix's columns.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Fold {
    /// Applied first: the stored column `i` belongs to the input `order[i]`.
    pub order: Option<Order>,
    /// 1 or -1 for each column. It serializes as a string of `+` and `-`.
    #[serde(serialize_with = "signs_as_text")]
    pub signs: Arc<[f32]>,
    pub block_size: usize,
}

fn signs_as_text<S: Serializer>(signs: &[f32], serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.serialize_str(&signs.iter().map(|&sign| if sign < 0.0 { '-' } else { '+' }).collect::<String>())
}

impl Fold {
    /// What the stored matrix multiplies, for these rows of inputs.
    pub fn inputs(&self, rows: &[f32]) -> Vec<f32> {
        let width = self.signs.len();
        let order = self.order.map_or_else(|| (0..width).collect(), Order::indices);
        let mut folded = Vec::with_capacity(rows.len());
        for row in rows.chunks_exact(width) {
            folded.extend(order.iter().zip(&*self.signs).map(|(&input, sign)| row[input] * sign));
        }
        hadamard(&mut folded, self.block_size);
        folded
    }

    /// Turns stored rows into weights.
    pub(super) fn unfold(&self, rows: &mut [f32]) {
        hadamard(rows, self.block_size);
        let order = self.order.map(Order::indices);
        for row in rows.chunks_exact_mut(self.signs.len()) {
            row.iter_mut().zip(&*self.signs).for_each(|(value, sign)| *value *= sign);
            if let Some(order) = &order {
                order.iter().zip(row.to_vec()).for_each(|(&input, value)| row[input] = value);
            }
        }
    }
}

/// Changes the keys of a file whose head was its folded table of tokens, for a head that is a plain tensor of its own.
pub fn unfold_head(metadata: &mut Metadata) {
    if metadata.remove(&format!("{PREFIX}tied_output")).is_some() {
        metadata.set(format!("{PREFIX}version"), 1_u32);
    }
}

struct Keys<'a>(&'a Metadata);

impl Keys<'_> {
    fn get(&self, key: &str) -> Setting {
        let name = format!("{PREFIX}{key}");
        Setting::from_gguf(name.clone(), self.0.get(&name))
    }

    /// These lists are longer than a [`Setting`] holds.
    fn list<T: for<'item> FromValue<'item>>(&self, key: &str) -> Result<Vec<T>> {
        let list = self.0.optional(&format!("{PREFIX}{key}"));
        Ok(list.map_err(|_| self.get(key).bad(Vec::<T>::expected()))?.unwrap_or_default())
    }

    fn require(&self, key: &str, value: &str) -> Result<()> {
        self.get(key).text()?;
        self.get(key).require_absent_or(value)
    }

    /// The signs for each width of a row, or `None` if all are 1.
    fn signs(&self) -> Result<Option<HashMap<usize, Arc<[f32]>>>> {
        match self.get("sign_mode").text()? {
            "identity" => return Ok(None),
            "explicit" => {}
            _ => return Err(self.get("sign_mode").unsupported()),
        }
        let (widths, values) = (self.list::<usize>("sign_widths")?, self.list::<f32>("sign_values")?);
        let bad_values = || self.get("sign_values").bad("a 1 or a -1 for each column that sign_widths counts");
        let (mut by_width, mut rest) = (HashMap::new(), &values[..]);
        for width in widths {
            if by_width.insert(width, rest.split_off(..width).ok_or_else(bad_values)?.into()).is_some() {
                return Err(self.get("sign_widths").bad("a list of different widths"));
            }
        }
        if !rest.is_empty() || values.iter().any(|sign| sign.abs() != 1.0) {
            return Err(bad_values());
        }
        Ok(Some(by_width))
    }
}

/// Gives the links of folded tensors their [`Fold`].
pub(super) fn locate(description: &mut Description, file: &Gguf) -> Result<()> {
    let mut own_keys = file.metadata().iter().filter(|(name, _)| name.starts_with("prism.")).peekable();
    if own_keys.peek().is_none() {
        return Ok(());
    }
    let is_known = |name: &str| name.strip_prefix(PREFIX).is_some_and(|key| KEYS.contains(&key));
    if let Some((name, value)) = own_keys.find(|(name, _)| !is_known(name)) {
        return Err(Setting::from_gguf(name.to_owned(), Some(value)).unsupported());
    }
    let keys = Keys(file.metadata());
    let version = keys.get("version").within(1, 2)?;
    keys.require("transform", "normalized-sylvester-walsh-hadamard")?;
    keys.require("axis", "input-last-dimension")?;
    let block_size = keys.get("block_size").within(1, MAX_BLOCK_SIZE)?;
    if !block_size.is_power_of_two() {
        return Err(keys.get("block_size").bad("a power of two"));
    }
    let signs = keys.signs()?;
    let grouped_heads = keys.get("gdn_v_grouped").or_value(false).flag()?;
    let (matrices, tables) = (keys.list::<String>("weight_names")?, keys.list::<String>("inverse_weight_names")?);
    if matrices.is_empty() {
        return Err(keys.get("weight_names").bad("a list of tensors"));
    }

    let has_folded_head =
        file.tensor("output.weight").is_none() && tables.iter().any(|name| name == "token_embd.weight");
    if keys.get("tied_output").or_value(false).flag()? != has_folded_head || (version == 2) != has_folded_head {
        let expected = "true, with version 2, if the head is the folded table of tokens, and otherwise false";
        return Err(keys.get("tied_output").or_value(false).bad(expected));
    }

    let orders = if grouped_heads { grouped_orders(&description.blueprint.layers) } else { HashMap::new() };
    let lists = [("weight_names", matrices, Role::Matrix), ("inverse_weight_names", tables, Role::Table)];
    for (key, names, role) in lists {
        for name in names {
            let listed = |problem: &str| Error::BadTensor {
                name: name.escape_debug().to_string(),
                problem: format!("is listed in {PREFIX}{key}, but {problem}"),
            };
            // A listed tensor has no link here if it belongs to the MTP block, or this is that block's description.
            let width = file.tensor(&name).ok_or_else(|| listed("the file has no such tensor"))?.row_len();
            if !width.is_multiple_of(block_size) {
                return Err(listed(&format!("its rows of {width} are not whole blocks of {block_size}")));
            }
            let id = description.links.iter().position(|link| link.tensor == name);
            if id.is_some_and(|id| description.is_read_directly(TensorId(id))) {
                return Err(listed("packwise cannot unfold a matrix for each head, or a table of n-grams"));
            }
            for (id, link) in description.links.iter_mut().enumerate().filter(|(_, link)| link.tensor == name) {
                if link.role != role || link.shape.last() != Some(&width) {
                    return Err(listed("the model does not use it in that way"));
                }
                let signs = match &signs {
                    Some(signs) => signs.get(&width).ok_or_else(|| listed("sign_widths lacks its width"))?.clone(),
                    None => vec![1.0; width].into(),
                };
                link.storage.fold = Some(Fold { order: orders.get(&id).copied(), signs, block_size });
            }
        }
    }
    Ok(())
}

/// For the output projection of each delta net, the order that groups its tiled value heads by key head.
fn grouped_orders(layers: &[Layer]) -> HashMap<usize, Order> {
    let mut orders = HashMap::new();
    for body in layers.iter().flat_map(Layer::bodies) {
        if let Body::DeltaNet(net) = body
            && net.tiled
        {
            let (outer, inner) = (net.value_heads / net.key_heads, net.key_heads);
            orders.insert(net.output.weight.0, Order::Swapped { skip: 0, groups: 1, outer, inner, run: net.value_dim });
        }
    }
    orders
}
