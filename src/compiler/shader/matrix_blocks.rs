//! Composes square cooperative matrices of the smaller blocks that a device multiplies.
//!
//! Each matrix type becomes an array of blocks in row-major order, and each operation on a matrix
//! becomes one for each block. So kernels need not know the device's shape.

use std::collections::HashMap;

use spirv::{CooperativeMatrixLayout, CooperativeMatrixUse, Op};

use super::words::{Id, Instruction, Spirv};

/// A matrix type as blocks.
#[derive(Clone, Copy)]
struct Grid {
    /// The type of one block.
    block: Id,
    /// The rows and columns of a block, and those of blocks in the matrix.
    extents: [u32; 2],
    counts: [u32; 2],
    component_bytes: u32,
}

impl Grid {
    fn len(self) -> u32 {
        self.counts[0] * self.counts[1]
    }
}

struct Composer<'a> {
    spirv: &'a mut Spirv,
    u32_type: Id,
    /// Of each matrix type, and of each value that has such a type.
    grids: HashMap<Id, Grid>,
    /// The size of each scalar and vector type, and for a pointer type that of its target.
    bytes: HashMap<Id, u32>,
    chains: HashMap<Id, Instruction>,
    /// The functions, as far as they are rewritten.
    code: Vec<Instruction>,
}

/// `shape` is the M×N×K of the device's product.
pub(super) fn compose(spirv: &mut Spirv, shape: [u32; 3]) -> Result<(), String> {
    if spirv.all(Op::TypeCooperativeMatrixKHR).next().is_none() {
        return Ok(());
    }
    let u32_type = spirv.scalar_type(Op::TypeInt, &[32, 0]);
    let functions = spirv.code.iter().position(|each| each.op == Op::Function);
    let functions = spirv.code.split_off(functions.unwrap_or_default());
    let (grids, bytes, chains, code) = Default::default();
    let mut composer = Composer { spirv, u32_type, grids, bytes, chains, code };
    composer.declare_blocks(shape)?;
    functions.into_iter().try_for_each(|each| composer.rewrite(each))?;

    // What is now only put together can no longer be contracted.
    let Composer { grids, mut code, .. } = composer;
    spirv.code.retain(|Instruction { op, operands }| {
        *op != Op::Decorate
            || operands[1] != spirv::Decoration::NoContraction as u32
            || !grids.contains_key(&operands[0])
    });
    spirv.code.append(&mut code);
    Ok(())
}

impl Composer<'_> {
    fn declare_blocks(&mut self, [m, n, k]: [u32; 3]) -> Result<(), String> {
        for each in std::mem::take(&mut self.spirv.code) {
            let size = |kind| self.bytes.get(&kind).copied();
            match (each.op, &each.operands[..]) {
                (Op::TypeInt | Op::TypeFloat, &[id, bits, ..]) => {
                    _ = self.bytes.insert(id, bits / 8)
                }
                (Op::TypeVector, &[id, of, len]) => {
                    self.bytes.extend(size(of).map(|it| (id, it * len)))
                }
                (Op::TypePointer, &[id, _, to]) => self.bytes.extend(size(to).map(|it| (id, it))),
                (Op::ConstantNull, &[kind, id]) => self.note_value(kind, id),
                (Op::TypeCooperativeMatrixKHR, &[id, component, scope, rows, _, role]) => {
                    let extents = match CooperativeMatrixUse::from_u32(self.value(role)?) {
                        Some(CooperativeMatrixUse::MatrixAKHR) => [m, k],
                        Some(CooperativeMatrixUse::MatrixBKHR) => [k, n],
                        _ => [m, n],
                    };
                    let side = self.value(rows)?;
                    if extents.iter().any(|&extent| !side.is_multiple_of(extent)) {
                        return Err(format!("a side of {side} is not whole blocks of {m}×{n}×{k}"));
                    }
                    let grid = Grid {
                        block: self.spirv.new_id(),
                        extents,
                        counts: extents.map(|extent| side / extent),
                        component_bytes: self.bytes[&component],
                    };
                    let [rows, columns, len] =
                        [extents[0], extents[1], grid.len()].map(|it| self.constant(it));
                    self.spirv.code.extend([
                        Instruction::new(
                            each.op,
                            &[grid.block, component, scope, rows, columns, role],
                        ),
                        Instruction::new(Op::TypeArray, &[id, grid.block, len]),
                    ]);
                    self.grids.insert(id, grid);
                    continue;
                }
                _ => {}
            }
            self.spirv.code.push(each);
        }
        Ok(())
    }

    fn rewrite(&mut self, each: Instruction) -> Result<(), String> {
        let Instruction { op, operands } = &each;
        let grid = operands.first().and_then(|kind| self.grids.get(kind)).copied();
        let blocks = match (*op, &operands[..], grid) {
            (Op::CooperativeMatrixLoadKHR, &[_, _, pointer, ref how @ ..], Some(grid)) => {
                let corners = self.corners(grid, pointer, how)?.into_iter();
                corners.map(|at| self.emit(*op, grid.block, &[&[at], how].concat())).collect()
            }
            (Op::CooperativeMatrixStoreKHR, &[pointer, matrix, ref how @ ..], _) => {
                let (grid, blocks) = self.blocks(matrix)?;
                for (at, block) in self.corners(grid, pointer, how)?.into_iter().zip(blocks) {
                    self.code.push(Instruction::new(*op, &[&[at, block], how].concat()));
                }
                return Ok(());
            }
            (Op::CooperativeMatrixMulAddKHR, &[_, _, a, b, c, ref flags @ ..], Some(grid)) => {
                let ((left, a), (_, b)) = (self.blocks(a)?, self.blocks(b)?);
                let (depth, columns) = (left.counts[1] as usize, grid.counts[1] as usize);
                let (_, mut sums) = self.blocks(c)?;
                for k in 0..depth {
                    for (at, sum) in sums.iter_mut().enumerate() {
                        let terms =
                            [a[at / columns * depth + k], b[k * columns + at % columns], *sum];
                        *sum = self.emit(*op, grid.block, &[&terms, flags].concat());
                    }
                }
                sums
            }
            (Op::FAdd | Op::FSub | Op::FMul, &[_, _, a, b], Some(grid)) => {
                let pairs = self.blocks(a)?.1.into_iter().zip(self.blocks(b)?.1);
                pairs.map(|(a, b)| self.emit(*op, grid.block, &[a, b])).collect()
            }
            (Op::MatrixTimesScalar | Op::CompositeInsert, _, Some(_)) => {
                return Err(format!("Op{op:?} cannot be applied to a matrix of blocks"));
            }
            (_, &[kind, id, ..], _) => {
                self.note_value(kind, id);
                self.chains.extend((*op == Op::AccessChain).then(|| (id, each.clone())));
                self.code.push(each);
                return Ok(());
            }
            _ => {
                self.code.push(each);
                return Ok(());
            }
        };
        self.note_value(operands[0], operands[1]);
        self.code
            .push(Instruction::new(Op::CompositeConstruct, &[&operands[..2], &blocks].concat()));
        Ok(())
    }

    /// Notes that `id` is a matrix, if `kind` is the type of one.
    fn note_value(&mut self, kind: Id, id: Id) {
        self.grids.extend(self.grids.get(&kind).map(|&grid| (id, grid)));
    }

    fn blocks(&mut self, matrix: Id) -> Result<(Grid, Vec<Id>), String> {
        let grid = *self.grids.get(&matrix).ok_or("an operand is not a matrix")?;
        let block = |at| self.emit(Op::CompositeExtract, grid.block, &[matrix, at]);
        Ok((grid, (0..grid.len()).map(block).collect()))
    }

    /// A pointer to each block of the matrix at `pointer`. `how` starts with its layout and stride.
    fn corners(&mut self, grid: Grid, pointer: Id, how: &[u32]) -> Result<Vec<Id>, String> {
        let chain = self.chains.get(&pointer).ok_or("a matrix must start at an array's element")?;
        let mut chain = chain.operands.clone();
        let (last, start) = (chain.len() - 1, chain[chain.len() - 1]);
        let element_bytes = self.bytes[&chain[0]];
        let is_by_rows = self.value(how[0])? == CooperativeMatrixLayout::RowMajorKHR as u32;
        let corner = |at: u32| {
            let [row, column] = [at / grid.counts[1], at % grid.counts[1]];
            let [row, column] = [row * grid.extents[0], column * grid.extents[1]];
            let [line, place] = if is_by_rows { [row, column] } else { [column, row] };
            let [line, place] =
                [line, place * grid.component_bytes / element_bytes].map(|it| self.constant(it));
            let lines = self.emit(Op::IMul, self.u32_type, &[line, how[1]]);
            let offset = self.emit(Op::IAdd, self.u32_type, &[lines, place]);
            chain[last] = self.emit(Op::IAdd, self.u32_type, &[start, offset]);
            self.emit(Op::AccessChain, chain[0], &chain[2..])
        };
        Ok((0..grid.len()).map(corner).collect())
    }

    fn emit(&mut self, op: Op, kind: Id, operands: &[u32]) -> Id {
        let id = self.spirv.new_id();
        self.code.push(Instruction::new(op, &[&[kind, id], operands].concat()));
        id
    }

    fn constant(&mut self, value: u32) -> Id {
        let is_wanted = |it: &&[u32]| it[0] == self.u32_type && it[2] == value;
        let known = self.spirv.all(Op::Constant).find(is_wanted).map(|it| it[1]);
        known.unwrap_or_else(|| {
            let id = self.spirv.new_id();
            self.spirv.code.push(Instruction::new(Op::Constant, &[self.u32_type, id, value]));
            id
        })
    }

    fn value(&self, constant: Id) -> Result<u32, String> {
        self.spirv.constant_value(constant).ok_or_else(|| format!("%{constant} is not a constant"))
    }
}
