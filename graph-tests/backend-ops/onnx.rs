//! `backend-ops onnx`: runs ONNX models, and compares their outputs with recorded ones.
//!
//! `NAME.safetensors` holds each run's tensors as `RUN/in/NAME` and `RUN/out/NAME`. Its metadata has
//! the tolerances `relative` and `absolute`, and may have the most `read_backs` that a run may need.

use std::path::Path;

use vkgraph::files::Safetensors;
use vkgraph::onnx::{Model, Session};
use vkgraph::{DType, Device, Error, Specialization, TensorInfo};

use crate::{Common, Outcome, print};

pub fn run(common: &Common, folder: &Path) -> Outcome {
    let device = common.open_device_with(Specialization::Auto)?;
    let entries = std::fs::read_dir(folder).map_err(|it| format!("{}: {it}", folder.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Outcome<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|ending| ending == "onnx"));
    paths.sort();

    let (mut right, mut refused, mut wrong) = (0, 0, 0);
    for path in paths {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        if common.case.as_ref().is_some_and(|part| !name.contains(part)) {
            continue;
        }
        let (count, verdict) = match check(&device, &path) {
            Ok(summary) => (&mut right, format!("ok, {summary}")),
            Err(error) => match error.downcast_ref() {
                Some(Error::Unsupported(reason)) => (&mut refused, format!("refused: {reason}")),
                _ => (&mut wrong, format!("FAILED: {error}")),
            },
        };
        *count += 1;
        print(format_args!("{name}: {verdict}"))?;
    }
    print(format_args!("{right} right, {refused} refused, {wrong} wrong"))?;
    if wrong > 0 || right == 0 { Err("a case failed, or none passed".into()) } else { Ok(()) }
}

fn check(device: &Device, path: &Path) -> Outcome<String> {
    let (model, file) =
        (Model::open(path)?, Safetensors::open(path.with_extension("safetensors"))?);
    let number = |key| file.metadata(key).and_then(|text| text.parse::<f64>().ok());
    let tolerance = [number("relative").unwrap_or(0.0), number("absolute").unwrap_or(0.0)];
    let (mut session, mut largest, mut read_backs) = (model.load(device)?, 0.0_f64, 0);
    let has_run = |run: &usize| file.names().any(|name| name.starts_with(&format!("{run}/")));
    for run in (0..).take_while(|run| *run == 0 || has_run(run)) {
        for port in model.inputs() {
            let key = format!("{run}/in/{}", port.name);
            let TensorInfo { dtype, shape, .. } = file.info(&key)?;
            session.set_bytes(&TensorInfo::new(&port.name, *dtype, shape), file.data(&key)?)?;
        }
        session.compute()?;
        for port in model.outputs() {
            let key = format!("{run}/out/{}", port.name);
            let expected = (file.info(&key)?, file.data(&key)?);
            let error = compare(&session, &port.name, expected, tolerance);
            largest = largest.max(error.map_err(|error| format!("{key} {error}"))?);
        }
        read_backs = read_backs.max(session.read_backs());
    }
    if number("read_backs").is_some_and(|most| read_backs as f64 > most) {
        return Err(format!("it needs {read_backs} read-backs").into());
    }
    Ok(format!("off by at most {largest:.1e}, with {read_backs} read-backs"))
}

/// Gives the largest difference. Integers must be equal.
fn compare(
    session: &Session,
    name: &str,
    (expected, bytes): (&TensorInfo, &[u8]),
    [relative, absolute]: [f64; 2],
) -> Outcome<f64> {
    let (TensorInfo { dtype, shape, .. }, own) = (session.output(name)?, session.get_bytes(name)?);
    if (dtype, &shape) != (expected.dtype, &expected.shape) {
        return Err(format!("is {dtype} {shape}, not {} {}", expected.dtype, expected.shape).into());
    }
    let is_float = matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
    let elements = own.chunks(dtype.block_bytes()).zip(bytes.chunks(dtype.block_bytes()));
    let values = dtype.decode(own)?.into_iter().zip(dtype.decode(bytes)?);
    let (mut largest, mut first_wrong) = (0.0_f64, None);
    for (at, ((got, wanted), (a, b))) in values.zip(elements).enumerate() {
        if a == b || is_float && got.is_nan() && wanted.is_nan() {
            continue;
        }
        let error = (f64::from(got) - f64::from(wanted)).abs();
        largest = largest.max(error);
        if !(is_float
            && wanted.is_finite()
            && error <= absolute + relative * f64::from(wanted.abs()))
        {
            first_wrong.get_or_insert((at, got, wanted));
        }
    }
    match first_wrong {
        Some((at, got, wanted)) => {
            Err(format!("has {got} at {at}, not {wanted}, and is off by up to {largest:.1e}")
                .into())
        }
        None => Ok(largest),
    }
}
