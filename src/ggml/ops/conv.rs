//! Convolutions, pooling and resizing. ggml's parameters list the width first.

use vkgraph::{Conv, Error, Interpolation, Padding, Pool, Result, Tensor};

use super::call::Call;
use super::constants::{
    OP_POOL_AVG, OP_POOL_MAX, SCALE_FLAG_ALIGN_CORNERS, SCALE_FLAG_ANTIALIAS, SCALE_MODE_BICUBIC,
    SCALE_MODE_BILINEAR, SCALE_MODE_NEAREST,
};
use super::{Operation, gives};
use crate::require;

pub const OPS: &[Operation] = &[
    gives("CONV_2D", |c| Ok(c.floats(1)?.conv(c.any_floats(0)?, &sweeps::<2>(c)?))),
    gives("CONV_2D_DW", |c| {
        Ok(c.floats(1)?.conv(c.any_floats(0)?, &sweeps::<2>(c)?.groups(c.shape[1])))
    }),
    gives("CONV_3D", |c| {
        let [channels] = c.sizes(9)?;
        Ok(volumes(c.floats(1)?, channels)
            .conv(volumes(c.any_floats(0)?, channels), &sweeps::<3>(c)?))
    }),
    gives("CONV_TRANSPOSE_1D", |c| {
        require!([c.int(1), c.int(2)] == [0, 1], "it has padding or dilation");
        Ok(c.floats(1)?
            .squeeze(0)
            .conv_transpose(c.any_floats(0)?.squeeze(0), &Conv::new().stride(c.sizes::<1>(0)?)))
    }),
    gives("CONV_TRANSPOSE_2D", |c| {
        Ok(c.floats(1)?.conv_transpose(c.any_floats(0)?, &Conv::new().stride(c.sizes::<1>(0)?)))
    }),
    gives("IM2COL", |c| {
        if c.int(6) != 0 {
            return Ok(c.floats(1)?.im2col(&c.node.unread[2..], &sweeps::<2>(c)?));
        }
        let [stride, _, padding, _, dilation] = c.sizes(0)?;
        let conv = Conv::new().stride([stride]).padding([padding]).dilation([dilation]);
        Ok(c.floats(1)?.squeeze(0).im2col(&c.node.unread[3..], &conv))
    })
    .not_reading(0),
    gives("IM2COL_3D", |c| {
        Ok(volumes(c.floats(1)?, c.sizes::<1>(9)?[0]).im2col(&c.node.unread[1..], &sweeps::<3>(c)?))
    })
    .not_reading(0),
    gives("COL2IM_1D", |c| {
        let [stride, channels, padding] = c.sizes(0)?;
        Ok(c.floats(0)?.col2im_1d(c.shape_of(0)?[3] / channels.max(1), stride, padding))
    }),
    gives("POOL_1D", |c| {
        let ([size, stride, padding], x) = (c.sizes(1)?, c.floats(0)?);
        let pool = |x| pooled(c, x, &Pool::new([size]).stride([stride]), &[[padding; 2]]);
        if c.int(0) != OP_POOL_AVG || padding == 0 {
            return pool(x);
        }
        // Only here does ggml leave the padding out of a mean.
        let share = pool(c.graph.full([1, 1, 1, x.extent(3)], 1.0))?;
        Ok(share.select(pool(x)? / share, 0.0))
    }),
    gives("POOL_2D", |c| {
        let [width, height, across, down, left, top] = c.sizes(1)?;
        pooled(
            c,
            c.floats(0)?,
            &Pool::new([height, width]).stride([down, across]),
            &[[top; 2], [left; 2]],
        )
    }),
    gives("UPSCALE", resize),
];

/// The strides, paddings and dilations that the parameters start with.
fn sweeps<const AXES: usize>(c: &Call<'_, '_>) -> Result<Conv> {
    let list = |index: usize| -> Result<Vec<usize>> {
        Ok(c.sizes::<AXES>(index * AXES)?.into_iter().rev().collect())
    };
    Ok(Conv::new().stride(list(0)?).padding(list(1)?).dilation(list(2)?))
}

/// Takes apart the first axis, in which ggml joins samples and channels.
fn volumes(x: Tensor<'_>, channels: usize) -> Tensor<'_> {
    x.reshape([x.extent(0) / channels.max(1), channels, x.extent(1), x.extent(2), x.extent(3)])
}

/// The padding is written out, because ggml allows windows that hold nothing else.
fn pooled<'g>(
    c: &Call<'_, 'g>,
    x: Tensor<'g>,
    pool: &Pool,
    padding: &[[usize; 2]],
) -> Result<Tensor<'g>> {
    match c.int(0) {
        OP_POOL_MAX => Ok(x.pad(padding, Padding::Constant(f32::MIN)).max_pool(pool).0),
        OP_POOL_AVG => Ok(x.pad(padding, Padding::Constant(0.0)).avg_pool(pool)),
        kind => Err(Error::Unsupported(format!("there is no pooling {kind}"))),
    }
}

fn resize<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    let (from, flags) = (c.shape_of(0)?, c.int(0));
    let align_corners = flags & SCALE_FLAG_ALIGN_CORNERS != 0;
    let mode = match flags & !SCALE_FLAG_ALIGN_CORNERS {
        SCALE_MODE_NEAREST if !align_corners => None,
        SCALE_MODE_BILINEAR => Some(Interpolation::Linear { align_corners }),
        SCALE_MODE_BICUBIC => Some(Interpolation::Cubic { a: -0.75, align_corners }),
        mode if mode == SCALE_MODE_BILINEAR | SCALE_FLAG_ANTIALIAS && !align_corners => {
            Some(Interpolation::LinearAntialiased)
        }
        _ => return Err(Error::Unsupported(format!("there is no mode {flags}"))),
    };
    let mut x = c.floats(0)?;
    for axis in (0..if mode.is_some() { 2 } else { 4 }).filter(|&axis| from[axis] != c.shape[axis])
    {
        // ggml finds the nearest in f32, which now and then is another than in exact arithmetic.
        let factor = c.shape[axis] as f32 / from[axis] as f32;
        let nearest = |output| ((output as f32 / factor) as i32).min(from[axis] as i32 - 1);
        x = x.take(
            axis as isize,
            c.graph.constant(&Vec::from_iter((0..c.shape[axis]).map(nearest)), [c.shape[axis]]),
        );
    }
    Ok(mode.map_or(x, |mode| x.interpolate(&c.shape[2..], mode)))
}
