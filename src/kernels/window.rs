//! Lets the pool's tasks write rectangles of one matrix at the same time.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::pool::Pool;
use super::simd::{LANES, Simd};

impl Pool {
    /// Cuts a matrix of `width` columns into bands of rows at `row_cuts`, and each band into windows of
    /// `window_width` columns, and hands each window to `task`.
    pub fn for_each_window(
        &self,
        matrix: &mut [f32],
        width: usize,
        (row_cuts, window_width): (&[usize], usize),
        task: impl Fn(Window) + Sync,
    ) {
        assert!(row_cuts.is_sorted() && row_cuts.last().is_some_and(|&rows| rows <= matrix.len() / width));
        let origin = AtomicPtr::new(matrix.as_mut_ptr());
        let per_band = width.div_ceil(window_width);
        self.run((row_cuts.len() - 1) * per_band, &|index| {
            let (band, first) = (index / per_band, index % per_band * window_width);
            let (rows, columns) = (row_cuts[band]..row_cuts[band + 1], first..width.min(first + window_width));
            task(Window { origin: origin.load(Relaxed), width, band, rows, columns, matrix: PhantomData });
        });
    }
}

/// A rectangle of a matrix that one task may write.
pub struct Window<'a> {
    origin: *mut f32,
    width: usize,
    band: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    matrix: PhantomData<&'a mut [f32]>,
}

impl<'a> Window<'a> {
    /// A window at `rows` and `columns` of a matrix of which only this part exists, in `values`.
    pub fn over(values: &'a mut [f32], rows: Range<usize>, columns: Range<usize>) -> Self {
        assert_eq!(values.len(), rows.len() * columns.len());
        let origin = values.as_mut_ptr().wrapping_sub(rows.start * columns.len() + columns.start);
        Self { origin, width: columns.len(), band: 0, rows, columns, matrix: PhantomData }
    }

    /// Some of this window's columns.
    pub fn part(&mut self, columns: Range<usize>) -> Window<'_> {
        assert!(self.columns.start <= columns.start && columns.end <= self.columns.end);
        Window { columns, rows: self.rows(), ..*self }
    }

    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub fn band(&self) -> usize {
        self.band
    }

    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// Where this window's part of a row starts, for prefetching.
    #[inline]
    pub fn address(&self, row: usize) -> *const u8 {
        self.origin.wrapping_add(row * self.width + self.columns.start).cast()
    }

    /// It does nothing for a row outside the window.
    #[inline(always)]
    pub fn prefetch_row<S: Simd>(&self, s: S, row: usize) {
        if self.rows.contains(&row) {
            for column in (0..self.columns.len()).step_by(LANES) {
                s.prefetch_near(self.address(row).wrapping_add(column * size_of::<f32>()));
            }
        }
    }

    /// This window's part of the matrix's row `row`.
    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(self.rows.contains(&row));
        let start = self.origin.wrapping_add(row * self.width + self.columns.start);
        // SAFETY: every way to make a window borrows its values mutably and checks that it lies inside them, and
        // `for_each_window` makes each of its windows once, without overlap. `&mut self` lends one row at a time.
        unsafe { std::slice::from_raw_parts_mut(start, self.columns.len()) }
    }
}
