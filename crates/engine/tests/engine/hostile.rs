//! Whatever a file's settings say, it is refused or it runs.

use packwise_gguf::Value;

use crate::tiny;

#[test]
fn no_value_of_any_key_causes_a_panic() {
    let whole = [0, 1, 2, 3, 16, 1 << 20, u32::MAX].map(Value::from);
    let lists = [Vec::new(), vec![0, 0], vec![1, 2], vec![1, 0, 1, 1], vec![1, 1, 1, 1, 1]].map(Value::from);
    let others = [Value::I32(-1), Value::U64(u64::MAX), f32::NAN.into(), 1e-30_f32.into(), "x".into(), true.into()];
    let odd_values: Vec<Option<Value>> = whole.into_iter().chain(lists).chain(others).map(Some).chain([None]).collect();
    let (mut refused, mut ran) = (0, 0);
    for name in tiny::DECODERS.into_iter().chain(["bert"]) {
        let file = tiny::file(name);
        for ((key, _), value) in file.metadata().iter().flat_map(|key| odd_values.iter().map(move |value| (key, value)))
        {
            println!("{key} = {value:?}");
            let mut metadata = file.metadata().clone();
            match value {
                Some(value) => metadata.set(key, value.clone()),
                None => drop(metadata.remove(key)),
            }
            let edited = tiny::written(&metadata, file.tensors());
            match tiny::load(&edited, 1).and_then(|mut model| model.embed(&[&[1, 2, 3]])) {
                Ok(_) => ran += 1,
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 1000 && ran > 200, "{refused} refused and {ran} ran");
}
