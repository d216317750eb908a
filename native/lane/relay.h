/* Passes a large group's notices from link to link without the GIL. */
#pragma once
#include "lane/lane.h"

#define MOST_RELAYED_RANKS (1 << 20)

extern PyTypeObject RelayType;
